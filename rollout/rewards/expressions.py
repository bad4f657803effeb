"""How numbers and formulas are written in a reply: where each starts and ends, and its units."""

import re
import unicodedata

from offbeat.rollout.rewards.final_answer import LONGEST_ANSWER, Notation, Span, marks

_FUNCTIONS = r"(?:sqrt|pi|sin|cos|tan|log|ln|exp)(?![A-Za-z])"
MULTIPLIERS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
MULTIPLIERS |= {"trillion": 10**12, "万": 10**4, "亿": 10**8}
_MULTIPLIER = rf"(?:{'|'.join(MULTIPLIERS)})(?![A-Za-z])"
_SIGNS = {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{FRACTION SLASH}": "/", "\r": ""}
_SIGNS |= {"\N{MULTIPLICATION SIGN}": r"\times ", "·": r"\cdot ", "÷": r"\div ", "π": r"\pi "}
_SIGNS |= {"∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "\N{UNION}": r"\cup "}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?:\{,\}|,?\\[,!])(?<=.)(?=\d{3}(?!\d))", ","),
        (r"\*\*(?<=[\w)]\*\*)(?=\d)", "^"),
        (r"(?:√|square root of )\s?(\d+(?:\.\d+)?|[a-z]\b)", r"\\sqrt{\1}"),
        ("√", "sqrt"),
        (r" (?<=\d )x (?=\d)|x(?<=\dx)(?=10\^)", r" \\times "),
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
_POWER = r"(?:\^\{?-?\d\}?)?"
_TOKEN = re.compile(
    r"(?P<formula>\$\$[^$]+\$\$|\\\[.{1,300}?\\\]|\\\(.{1,300}?\\\)"
    r"|(?<![\\\d])\$(?:(?![\s$])[^$\n]+(?<![\s\\])| [^$\n]+ )\$(?!\d))"
    r"|(?P<space>[ \t]+|\\[,;! ])"
    r"|(?P<number>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:[eE][-+]?\d+)?(?::\d+)*)"
    r"|(?P<other>\*\*|\\[()\[\]]|\\q?quad|</?[a-z_|]+>|->|=>|<<|>>|\\(?:Rightarrow|implies|to)\b)"
    r"|(?P<operator>[-+*/^=<>≈]|_(?=[\d{])|\\(?:times|cdot|div|ast|approx|[lgn]eq?|pm|in|cup)\b)"
    rf"|(?P<command>\\[A-Za-z]+|{_FUNCTIONS}|{_MULTIPLIER})"
    rf"|(?P<word>[A-Za-z]{{2,}}+(?:-?\d+)?(?:/[a-z]+)*{_POWER}|[A-Za-z]['\u2019][a-z]+"
    r"|i\.e\.|e\.g\.|(?<!\S)[aAI](?= (?!(?:or|and|is|for|if|when|where)\b)[a-z]{2}))"
    r"|(?P<open>[(\[{]|\\\{)|(?P<close>[)\]}]|\\\})"
    r"|(?P<symbol>[A-Za-z°]|\\?%|(?:\\?\$|[€£¥₹])(?= ?[-\d.])|!(?=[)}/.,]| [-+*/=a-z]))"
    r"|.",
    re.S,
)
_STYLE = re.compile(
    r"\\(?:mathbf|boldsymbol|bm|textbf|boxed|underline)\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
)
_TEXT = re.compile(r"\\(?:text(?:rm|it|normal)?|mbox|mathrm)\s*\{([^{}]*)\}")
_LAYOUT = re.compile(
    r"(?<!\\)\\(?:[()\[\],;:! ]|q?quad|displaystyle|(?:left|right)(?![a-z]))|\\?\$|[€£¥₹~`]|\*\*"
)
_UNIT_WORD = (
    rf"(?!{_FUNCTIONS}|{_MULTIPLIER}|(?:or|not|more|less|fewer|plus|minus|maybe|bn)\b)"
    rf"(?:[^\W\d_]{{2,}}+|[mgshlLNJWVKCFA\u4e00-\u9fff](?![A-Za-z])) ?{_POWER}"
)
_UNIT = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=\\pi)|(?<=llion))(?: ++|(?=[\u4e00-\u9fff]))"
    rf"{_UNIT_WORD}(?:(?: ?/ ?| ?\\cdot ?| +){_UNIT_WORD})*+\Z"
)
SHORT_UNIT = (
    r"(?:[kcm]?[mgl]|mL|L|m?s|h|hrs?|min|ft|yd|mi|in|lbs?|oz|mph|k?[JW]|Hz|eV|Pa|[AP]M|st|nd|rd|th)"
    rf"(?:/[a-z]+)?{_POWER}"
)
_DEGREES = re.compile(r" ?(?:\^ ?\{? ?\\circ ?\}?|°|\\degree)(?: *[CF]\b)?")
_PROSE = re.compile(rf"(?:^|[ (])(?!{_FUNCTIONS}|{_MULTIPLIER})[A-Za-z]{{2,}}[:,]? (?![-+=^/])")
_HAS_NUMBER = re.compile(r"\d|\\pi|\\infty")
_NEGATED = re.compile(r"(?:\bnot|n't(?: be)?|\bnever|instead of|rather than|不是)[ *$]*\Z", re.I)
# Numbers that a concluding sentence repeats from the question: "after 3 days", "each of the 4".
_CONTEXT = re.compile(r"\b(?:the|all|these|those|his|her|their|its|every|step|out of) \Z", re.I)
_DURING = re.compile(r"\b(?:after|in|over|for|during|within|across) \Z", re.I)
_TIME = re.compile(r" (?:second|minute|hour|day|week|month|year)|-[a-z]")


def plain(text: str) -> str:
    """Typographic signs, thousands separators and arithmetic in words, in one spelling."""
    if not text.isascii():
        text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
        text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
        text = re.sub("(?<=\\d)[\u2009\u202f](?=\\d{3}(?!\\d))", ",", text)
        text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SIGNS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def expressions_in(text: str) -> list[Span]:
    """Each whole expression in some prose, so that no part of one is taken for a value."""
    spans: list[Span] = []
    run: list[re.Match[str]] = []
    opened: list[str] = []

    def finish() -> None:
        if span := _trimmed(run, text):
            spans.append(span)
        run.clear()
        opened.clear()

    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if kind == "space":
            continue
        if not ("{" in opened and token[0] != "\n") and not (opened and token[0] == ","):
            if run and not _continues(run[-1], token, bool(opened)):
                finish()
            if not run and kind in (None, "word", "other", "close"):
                continue
        run.append(token)
        if kind == "open":
            opened.append(token[0][-1])
        elif kind == "close" and opened:
            opened.pop()
    finish()
    return spans


def _continues(last: re.Match[str], token: re.Match[str], in_brackets: bool) -> bool:
    kinds, is_touching = (last.lastgroup, token.lastgroup), last.end() == token.start()
    if kinds[1] in (None, "other"):
        return False
    if kinds[1] == "word":  # 2ab and 5km, but not 7-day
        return is_touching and kinds[0] == "number"
    if kinds[1] == "close":
        return in_brackets
    if is_touching or in_brackets or "operator" in kinds or token[0].endswith("%"):
        return True
    if kinds == ("number", "number"):  # 1 1/2 and 1 200
        return bool(re.match(r"\d+/\d|\d{3}(?!\d)", token.string[token.start() : token.end() + 2]))
    if kinds[0] == "formula":
        return token[0] in MULTIPLIERS
    return (kinds[1] == "command" and kinds[0] != "symbol") or (
        (kinds[0] == "command" and last[0] not in MULTIPLIERS) or last[0] == "$"
    )


def _trimmed(run: list[re.Match[str]], text: str) -> Span | None:
    """A run of tokens without the punctuation at its ends. None if no value is left."""
    first, last = 0, len(run) - 1
    while first <= last and (run[last].lastgroup in ("operator", "open") or run[last][0] == ","):
        last -= 1
    unclosed = sum((t.lastgroup == "open") - (t.lastgroup == "close") for t in run[: last + 1])
    while first <= last:
        token = run[first]
        before, after = text[: token.start()][-2:], text[token.end() : token.end() + 1]
        is_sign = token[0] in ("-", r"\pm") and not (before[-1:] == "\n" and after == " ")
        # "9 eggs * 2" ends in an operand, which is no value.
        is_operand = (
            token[0] in ("+", "*", "/", r"\times") and before[:1].isalpha() and after == " "
        )
        if token.lastgroup == "open" and unclosed > 0:
            unclosed -= 1
        elif token.lastgroup != "operator" or is_sign or is_operand:
            break
        first += 1
    if first > last:
        return None
    return run[first].start(), run[last].end()


def _values(text: str) -> list[Span]:
    """The expressions, but for units such as m/s^2 that follow a number."""
    spans = expressions_in(text)
    return [
        (start, end)
        for (_, previous), (start, end) in zip([(0, -9), *spans], spans, strict=False)
        if not (start - previous <= 1 and _UNIT.search(f"1 {text[start:end][:40]}"))
    ]


def _is_aside(text: str, start: int, end: int) -> bool:
    nearby = max(0, start - 12)
    return bool(
        _CONTEXT.search(text, nearby, start)
        or (_DURING.search(text, nearby, start) and _TIME.match(text, end))
    )


def _numbers(text: str) -> list[Span]:
    return [
        (start, end)
        for start, end in _values(text)
        if (_HAS_NUMBER.search(text, start, end) or text[start] in "$\\")
        and not _NEGATED.search(text, max(0, start - 16), start)
    ]


def _conclusion(text: str) -> Span | None:
    """The last number. In its sentence, one in bold comes first, and an aside comes last."""
    last_digit = re.search(r"\d|\$|[)\]]\\", text[::-1])
    end = len(text) - last_digit.start() + 80 if last_digit else len(text)
    offset = max(0, end - LONGEST_ANSWER)
    text = text[offset:end]
    if not (spans := _numbers(text)):
        return None
    breaks = re.finditer(r"[.!?]\s|[\n。]", text[: spans[-1][0]])
    sentence = max((match.end() for match in breaks), default=0)

    def rank(span: Span) -> tuple[bool, bool, Span]:
        before = text[sentence : span[0]]
        is_bracketed = before.count("(") > before.count(")") or text[span[0]] == "("
        is_main = not (is_bracketed or _is_aside(text, *span) or before.endswith(", or "))
        return before.count("**") % 2 == 1 and is_main, is_main, span

    start, end = max((span for span in spans if span[0] >= sentence), key=rank)
    if offset and start < 8:  # the end of an expression that is too long
        return None
    if re.search(r"(?<!\S)\d+\s+\d+\s+\Z", text[max(0, start - 40) : start]):  # 1 2 3
        return None
    if pages := re.fullmatch(r"\d+-(?=\d)(\d+)", text[start:end]):
        start += pages.start(1)
    return offset + start, offset + end


def bare(expression: str) -> str:
    """An expression without its delimiters, fonts, currency and unit."""
    text = expression
    for _ in range(3):
        text = _STYLE.sub(r"\1", text)
    text = _TEXT.sub(lambda match: match[1] if match[1] in ("e", "i") else f" {match[1]} ", text)
    text = " ".join(_DEGREES.sub(" ", _LAYOUT.sub(" ", text)).split()).rstrip(".。 ")
    text = re.sub(r" ?(?:\\?%|per ?cent\b)", r"\\%", text)
    text = re.sub(r"\\[dtc]frac", r"\\frac", text)
    if not (unit := _UNIT.search(text)):
        return text
    # Outside \text, short words may be variables, as in 2 ab.
    is_unit = _TEXT.search(expression) or re.search(r"[A-Za-z]{3}|[^ -~]", unit[0])
    is_unit = is_unit or re.fullmatch(rf"\d (?:{SHORT_UNIT}|[NJWVKCFA])", text[unit.start() - 1 :])
    return text[: unit.start()] if is_unit else text


def _enclosed(content: str) -> list[str]:
    """All of it if it is one formula. If it has words too, each value in them."""
    text = bare(content)
    if "\\begin" in text or not (_PROSE.search(text) and _HAS_NUMBER.search(text)):
        return [content.strip()]
    if re.search(r"\bor (?:more|less|fewer)\b", text):
        return [content.strip()]
    spans = _numbers(text)
    main = [span for span in spans if not _is_aside(text, *span)]
    return [text[start:end] for start, end in main or spans]


def _words(text: str) -> list[Span]:
    return [word.span() for word in re.finditer(r"(?<![\\\w])(?!or\b|and\b)[A-Za-z]+", text)]


def _only_word(text: str) -> Span | None:
    return words[0] if len(words := _words(text)) == 1 else None


EXPRESSIONS = Notation(_values, _enclosed, _conclusion, marks())
WORDS = Notation(_words, _enclosed, _only_word, marks())  # for an answer such as "Monday"
