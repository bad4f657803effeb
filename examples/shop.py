"""A catalog of a function, an MCP server, a skill and two facts. As a script, it is that server.

offbeat train model.path=Qwen/Qwen3-1.7B engine=sglang data.train=questions.csv reward=number \\
    agent=react harness.tools=examples/shop.py:CATALOG harness.catalog=bm25
"""

import sys

import offbeat

PRICES = {"kettle": 24.0, "lamp": 31.5, "rug": 80.0}
STOCK = {"kettle": 3, "lamp": 0, "rug": 12}


def price(item: str) -> float:
    """The price of an item, before tax."""
    return PRICES[item]


def stock(item: str) -> int:
    """How many of an item the warehouse holds."""
    return STOCK[item]


CATALOG = [
    price,
    offbeat.MCPServer("warehouse", [sys.executable, __file__]),
    offbeat.Skill(
        "quote",
        "Write a quote or an offer for a customer's order",
        "Check the stock first. Multiply the price by the count, and add tax.",
        tools=[price, "warehouse__stock"],
    ),
    offbeat.Fact("Tax is 20%.", about="quote, total, cost"),
    offbeat.Fact("Amounts are in euros.", always=True),
]

if __name__ == "__main__":
    from mcp.server import MCPServer

    server = MCPServer("warehouse")
    server.add_tool(stock)
    server.run()
