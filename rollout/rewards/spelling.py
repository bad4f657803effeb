"""Rewrites the many ways to write a number or a formula into one, so that they can be compared."""

import re
import unicodedata

from offbeat.rollout.rewards.final_answer import EUROPEAN_ANSWER

FUNCTIONS = r"(?:sqrt|pi|sin|cos|tan|log|ln|exp)(?![A-Za-z])"
MULTIPLIERS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
MULTIPLIERS |= {"trillion": 10**12, "万": 10**4, "亿": 10**8}
MULTIPLIER = rf"(?:{'|'.join(MULTIPLIERS)})(?![A-Za-z])"
_SIGNS = {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{FRACTION SLASH}": "/", "\r": ""}
_SIGNS |= {"\N{MULTIPLICATION SIGN}": r"\times ", "·": r"\cdot ", "÷": r"\div ", "π": r"\pi "}
_SIGNS |= {"∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "\N{UNION}": r"\cup "}
_REWRITES = [  # other ways to write a number or an operation, each with its usual spelling
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?:\{,\}|,?\\[,!])(?<=.)(?=\d{3}(?!\d))", ","),  # 1{,}200 and 1\,200
        (r"\{,\}(?<=\d...)(?=\d)", "."),  # 1{,}5
        (r"\\(?:begin|end)\{(?:align(?:ed)?|equation)\*?\}|(?:\\\\\s{0,9})?&(?= ?=)", ""),  # layout
        (r" : (?<=\d : )(?=\d)", ":"),  # 3 : 4
        (r"\*\*(?<=[\w)]\*\*)(?=\d)", "^"),  # 2**3
        (r"(?:√|square root of )\s?(\d+(?:\.\d+)?|[a-z]\b)", r"\\sqrt{\1}"),
        ("√", "sqrt"),
        (r"∛(\d+)", r"\\sqrt[3]{\1}"),
        (r"\\(?:text)?color\{\w+\}|\\(?:[Ll]arge|[Bb]igg?[lr]?)(?![a-z])", ""),  # colours and sizes
        (r" (?<=\d )x (?=\d)|x(?<=\dx)(?=10\^)", r" \\times "),  # 2 x 3 and 2x10^3
        (r" (?<=\d )(?:plus|minus|times|divided by|to the power of) (?=\d)", r" \\ast "),
        (r"(?:[Nn]egative|[Mm]inus) (?=\d)|负(?=\d)", "-"),
        (r" (?<=\d )squared", "^2"),
        (r" (?<=\d )cubed", "^3"),
        (r" (?<=\d )factorial", "!"),
        (r" (?<=\d )and a half", ".5"),
        (r" (?<=\d )thirds?\b(?![- ]grade)", "/3"),
        (r" (?<=\d )fifths\b", "/5"),
        (r" (?<=\d )tenths\b", "/10"),
    ]
]
_DECIMAL_COMMA = re.compile(r"(?<![\d,(\[{])(\d+),(?=\d\d?(?![\d)\]]|,\d))")  # 3,5 but not (3,5)
# 1.250 €
_EUROS = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?:\.\d{3}){1,4}(?=(?:,\d\d)? ?(?:€|[Ee]uro))")
_LAKHS = re.compile(r"(?:₹|\bRs\.?|\bINR) ?\d\d?(?:,\d\d){1,4},\d{3}")  # ₹1,25,000
POWER = r"(?:\^\{?-?\d\}?)?"
_STYLE = re.compile(  # a LaTeX command that only changes how its argument looks
    r"\\(?:math[bs]f|boldsymbol|bm|text(?:bf|tt)|boxed|underline)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
)
_TEXT = re.compile(r"\\(?:text(?:rm|it|normal)?|mbox|mathrm)\s*\{([^{}]*)\}")  # words in LaTeX
_LAYOUT = re.compile(  # delimiters, gaps, currency signs and Markdown
    r"(?<!\\)\\(?:[()\[\],;:! ]|q?quad|displaystyle|(?:left|right)(?![a-z]))|\\?\$|[€£¥₹~`]|\*\*"
)
_UNIT_WORD = (  # a word or a letter that may be a unit, with any power
    rf"(?!{FUNCTIONS}|{MULTIPLIER}|(?:or|not|more|less|fewer|plus|minus|maybe|bn)\b)"
    r"(?:[^\W\d_](?:(?:'|-(?=[a-z]{3}))?[^\W\d_])++\.?"  # also "sq." and "T-shirts"
    rf"|[mgshlLNJWVKCFA\u4e00-\u9fff](?![A-Za-z])) ?{POWER}"
)
UNIT = re.compile(  # such words after a number, up to the end: "5 miles per hour"
    rf"(?:(?<=[\d}})%])|(?<=\\pi)|(?<=llion))(?: ++|(?=[\u4e00-\u9fff]))"
    rf"{_UNIT_WORD}(?:(?: ?/ ?| ?\\cdot ?| +){_UNIT_WORD})*+\Z"
)
SHORT_UNIT = (  # abbreviations that are surely units, and no variables
    r"(?:[kcm]?[mgl]|mL|L|m?s|h|hrs?|min|ft|yd|mi|in|lbs?|oz|mph|k?[JW]|Hz|eV|Pa|[AP]M|st|nd|rd|th)"
    rf"(?:/[a-z]+)?{POWER}"
)
_DEGREES = re.compile(r" ?(?:\^ ?\{? ?\\circ ?\}?|°|\\degree)(?: *[CF]\b)?")
_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: n for n, word in enumerate(_BELOW_TWENTY.split())}
_NUMBER_WORDS |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_STATED = (  # what leads up to an answer: a mark, or a last sentence such as "So it takes"
    r"answer(?: is|:)[ *]{1,5}|<answer>\s?|\\boxed\{(?:\\text\{)?"
    r"|\b(?-i:So|Therefore|Thus),? (?=[^\d.\n]{1,200}+\.?\s*\Z)"
    r"(?:(?!(?:of|for|[io]n|by|to|with|all|his|her|their) )[a-z']+ ){1,8}?(?!one)"
)
_NUMBER_WORD = re.compile(  # "forty-two", but not "the two", "one of" or "two thirds"
    rf"(?P<mark>(?:{_STATED})(?![a-z-]+,? or )(?<!or ))?\b(?<!the )"
    rf"(?P<words>(?:(?:{_TENS.replace(' ', '|')})[- ])?(?:{'|'.join(_NUMBER_WORDS)}))"
    r"\b(?![- ](?:of|half|third|quarter|fourth|[a-z]+ths?)s?\b)",
    re.I,
)


def plain(text: str) -> str:
    """Gives typographic signs, thousands separators and arithmetic in words one spelling each."""
    if not text.isascii():
        text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)  # superscripts
        text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)  # so that 1½ becomes 1 1/2
        text = re.sub("(?<=\\d)[\u2009\u202f](?=\\d{3}(?!\\d))", ",", text)  # thin spaces
        text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SIGNS))
    text = _LAKHS.sub(lambda match: match[0].replace(",", ""), text)
    if re.search(EUROPEAN_ANSWER, text, re.I):
        text = _EUROS.sub(lambda match: match[0].replace(".", ""), text)
        text = _DECIMAL_COMMA.sub(r"\1.", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def with_digits(reply: str) -> str:
    """Writes number words below 100 as digits, in a stated answer or a reply without digits."""
    has_digits = re.search(r"\d", reply)

    def digits(match: re.Match[str]) -> str:
        words = re.split("[- ]", match["words"].casefold())
        if not match["mark"] and (has_digits or words == ["one"]):  # "the largest one"
            return match[0]
        return f"{match['mark'] or ''}{sum(_NUMBER_WORDS.get(word, 0) for word in words)}"

    return _NUMBER_WORD.sub(digits, reply)


def unstyled(text: str) -> str:
    for _ in range(3):
        text = _STYLE.sub(r"\1", text)
    text = _TEXT.sub(lambda match: match[1] if match[1] in ("e", "i") else f" {match[1]} ", text)
    text = " ".join(_DEGREES.sub(" ", _LAYOUT.sub(" ", text)).split()).rstrip(".。 ")
    text = re.sub(r" ?(?:\\?%|per ?cent\b)", r"\\%", text)
    return re.sub(r"\\[dtc]frac", r"\\frac", text)


def bare(expression: str) -> str:
    """An expression without its delimiters, fonts, currency and unit."""
    text = unstyled(expression)
    if not (unit := UNIT.search(text)):
        return text
    # Outside \text, short words may be variables, as in 2 ab.
    is_unit = _TEXT.search(expression) or re.search(r"[A-Za-z]{3}|[^ -~]", unit[0])
    is_unit = is_unit or re.fullmatch(rf"\d (?:{SHORT_UNIT}|[NJWVKCFA])", text[unit.start() - 1 :])
    return text[: unit.start()] if is_unit else text
