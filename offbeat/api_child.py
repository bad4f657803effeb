"""The process behind `offbeat.train` and `offbeat.evaluate`. It writes its outcome to a file."""

import contextlib
import io
import json
import sys
from pathlib import Path

from offbeat import cli
from offbeat.arguments import parse
from offbeat.configs.errors import ConfigError, DataError, OffbeatError, RunError
from offbeat.configs.hiding import hidden


def main(outcome: Path, argv: list[str]) -> None:
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            cli.run(parse(argv), argv)
        result = None, json.loads(printed.getvalue().splitlines()[-1])
        outcome.write_text(json.dumps(result))
    except (OffbeatError, OSError) as error:
        kind = next((k for k in (ConfigError, DataError) if isinstance(error, k)), RunError)
        outcome.write_text(json.dumps([kind.__name__, hidden(str(error))]))


if __name__ == "__main__":
    sys.exit(cli.exit_code(lambda: main(Path(sys.argv[1]), sys.argv[2:])))
