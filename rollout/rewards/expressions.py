"""How numbers and formulas are written in a reply: where each starts and ends, and its units."""

import re
import unicodedata

from offbeat.rollout.rewards.final_answer import (
    EUROPEAN_ANSWER,
    LONGEST_ANSWER,
    Notation,
    Span,
    marks,
)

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
        (r"\{,\}(?<=\d...)(?=\d)", "."),
        (r" : (?<=\d : )(?=\d)", ":"),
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
_DECIMAL_COMMA = re.compile(r"(?<![\d,(\[{])(\d+),(?=\d\d?(?![\d)\]]|,\d))")
# 1.250 €
_EUROS = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?:\.\d{3}){1,4}(?=(?:,\d\d)? ?(?:€|[Ee]uro))")
_LAKHS = re.compile(r"(?:₹|\bRs\.?|\bINR) ?\d\d?(?:,\d\d){1,4},\d{3}")  # ₹1,25,000
# Variables side by side, as in "ab + c". Short words and units are none.
_PRODUCT = (
    r"(?!(?:a[mnst]|[bhmw]e|[bm]y|[dgnst]o|i[fnst]|o[fknr]|u[ps]"
    r"|[ckm]m|[km][gl]|ft|hr|lb|oz|ln|pi)\b)"
    r"(?:[a-z]{2}|[a-d]{3}|[x-z]{3})(?![A-Za-z'])"
)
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
    rf"|(?P<product>(?<!\d ){_PRODUCT}(?= ?\+| - [\w(]|\^|/\d)|(?:(?<=[+=])|(?<=[-+=] )){_PRODUCT}"
    rf"|(?<=\A ){_PRODUCT}(?=\.?(?:\n|\Z)))"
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
_NO_CLAIM = re.compile(
    r"(?:\bnot|n't(?: be)?|\bnever|instead of|rather than|不是|\bstep)[ *$]*\Z"
    r"|\bI (?:can't|cannot|could not|couldn't|am unable)(?:(?! but )[^.,;:\n])*\Z",
    re.I,
)
# Numbers that a concluding sentence repeats from the question: "after 3 days", "each of the 4".
_CONTEXT = re.compile(r"\b(?:the|all|these|those|his|her|their|its|every) \Z", re.I)
_DURING = re.compile(r"\b(?:after|in|over|for|during|within|across) \Z", re.I)
# Numbers that the answer is chosen from or compared with.
_COMPARED = re.compile(
    r"\b(?:among(?:st)?|(?:larg|small|great|bigg|high|low)(?:er than|est(?: \w+)? of)"
    r"|followed by|out of|other (?:two|numbers),?)(?: both| the numbers)? "
    r"(?:[-\d.]+,? (?:and |or )?)*\Z",
    re.I,
)
# What a result depends on: "6 packs for 24 guests", "9 at x = 3", "40, which is 25% of it".
_CIRCUMSTANCE = re.compile(
    r"\d\**(?: [a-z]+){0,2} (?:for|from|by \w+ing|to (?!get|give|make|obtain|reach)[a-z]+) "
    r"(?=[\d,.]+ (?!dollars|euros)[a-z]{3})"
    r"|\b(?:at|when|where|as) (?:\\\( ?|\$)?(?=[a-z] ?(?:=|\\to))"
    r"|= ?\$?[\d,.]+(?: [a-z]+){1,4} (?:for|in|per|to [a-z]+) (?=\d+ [a-z])"
    r"|, which is (?=[\d.]+(?:% of| more| less| fewer))"
)
# "9 pets: 5 cats and 4 dogs", up to the last number.
_BREAKDOWN = re.compile(r"\d\** [a-z]+\**: [^=:\d]*\d[^=:]* and \$?\Z")
_REASON = re.compile(r"[^\s.],? (?:since|because|assuming|given that) (?!.*\b(?:so|therefore)\b)")
_SENTENCE_BREAK = re.compile(r"[.!?]\s|。|\n(?!(?:for|where|when|which) )")
# What may follow a conclusion without changing it.
_AFTERTHOUGHT = re.compile(
    r"(?:(?<=[.!。]\s)|(?<=\n))[ *#]*+(?:"
    r"(?:(?:quick |sanity |double[- ])?check|verif\w+|验算|检验)[ *]*:"
    r"|(?:substituting|plugging|checking|to (?:check|verify)|let(?: me|'s) (?:check|verify))"
    r"(?=.*(?:✓|✔|matches|checks out|\b(?:is |[.,] )correct\b|as (?:required|expected)))"
    r"|we can (?:check|verify) (?:this|it|that)|let me know"
    r"|\([A-Z][a-z]* [^()]*\)\W*\Z|\d\.\s*\Z)",
    re.I | re.S,
)
_GOES_ON = re.compile(r"(?i)\b(?:so|therefore|thus|hence|wait|actually|but|instead|total)\b")
# A first line that is only a number, or a number and its unit in bold, and then words.
_HEADLINE = re.compile(
    r"\s*+(?:\*\*(\$?-?\d[\d,]*(?:\.\d+)?%?)(?: [a-z]+){0,2}\.?\*\*\.?|(-?\d+(?:\.\d+)?)\n)"
    r" *\n\s*+\**[A-Z][a-z]"
)
_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: n for n, word in enumerate(_BELOW_TWENTY.split())}
_NUMBER_WORDS |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_NUMBER_WORD = re.compile(
    r"(?P<mark>answer(?: is|:)[ *]{1,5})?\b(?<!the )(?P<words>(?:(?:"
    + _TENS.replace(" ", "|")
    + r")[- ])?"
    rf"(?:{'|'.join(_NUMBER_WORDS)}))\b(?![- ](?:of|half|third|quarter|fourth|[a-z]+ths?)s?\b)",
    re.I,
)
_TIME = re.compile(r" (?:second|minute|hour|day|week|month|year)|-[a-z]")


def plain(text: str) -> str:
    """Typographic signs, thousands separators and arithmetic in words, in one spelling."""
    if not text.isascii():
        text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
        text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
        text = re.sub("(?<=\\d)[\u2009\u202f](?=\\d{3}(?!\\d))", ",", text)
        text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SIGNS))
    text = _LAKHS.sub(lambda match: match[0].replace(",", ""), text)
    if re.search(EUROPEAN_ANSWER, text, re.I):
        text = _EUROS.sub(lambda match: match[0].replace(".", ""), text)
        text = _DECIMAL_COMMA.sub(r"\1.", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def with_digits(reply: str) -> str:
    """Numbers below 100 that are spelt out, if one is the stated answer or no digit is given."""
    has_digits = re.search(r"\d", reply)

    def digits(match: re.Match[str]) -> str:
        words = re.split("[- ]", match["words"].casefold())
        if not match["mark"] and (has_digits or words == ["one"]):  # "the largest one"
            return match[0]
        return f"{match['mark'] or ''}{sum(_NUMBER_WORDS.get(word, 0) for word in words)}"

    return _NUMBER_WORD.sub(digits, reply)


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
    if kinds[1] == "command" and re.fullmatch(rf"\\?{_FUNCTIONS}", token[0]):  # 2x cos(x)
        return True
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
        (_CONTEXT.search(text, nearby, start) and "=" not in text[start:end])
        or _is_compared(text, start, end)
        or any(
            start <= match.end() <= start + 3
            for match in _CIRCUMSTANCE.finditer(text, max(0, start - 60), end + 12)
        )
        or (_DURING.search(text, nearby, start) and _TIME.match(text, end))
    )


def _is_compared(text: str, start: int, end: int) -> bool:
    """The last number in "among 44, 72 and 71, 72 is the largest" is the subject, and so is not."""
    if "=" in text[start:end] or text.startswith(" is the", end):
        return False
    return bool(_COMPARED.search(text, max(0, start - 80), start))


def _numbers(text: str) -> list[Span]:
    return [
        (start, end)
        for start, end in _values(text)
        if (_HAS_NUMBER.search(text, start, end) or text[start] in "$\\")
        and not _NO_CLAIM.search(text, max(0, start - 80), start)
    ]


def _conclusion(text: str) -> Span | None:
    """The last number. In its sentence, one in bold comes first, and an aside comes last.

    A check or a remark at the end is passed over, and so is the explanation of a headline.
    """
    if (top := _HEADLINE.match(text)) and not _GOES_ON.search(text):
        return top.span(top.lastindex or 0)
    last_digit = re.search(r"\d|\$|[)\]]\\", text[::-1])
    end = len(text) - last_digit.start() + 80 if last_digit else len(text)
    offset = max(0, end - LONGEST_ANSWER)
    text = text[offset:end]
    if not (spans := [span for span in _numbers(text) if not _is_compared(text, *span)]):
        return None
    remarks = (match.start() for match in _AFTERTHOUGHT.finditer(text, spans[0][1]))
    last = next((start for start in remarks if not _GOES_ON.search(text, start)), len(text))
    spans = [span for span in spans if span[0] < last]
    breaks = _SENTENCE_BREAK.finditer(text, 0, spans[-1][0])
    sentence = max((match.end() for match in breaks), default=0)

    if parts := _BREAKDOWN.search(text, sentence, spans[-1][0]):
        spans = [span for span in spans if span[0] <= parts.start()] or spans

    def rank(span: Span) -> tuple[bool, bool, Span]:
        before = text[sentence : span[0]]
        is_bracketed = before.count("(") > before.count(")") or (
            text[span[0]] == "(" and not before.endswith((" is ", " at "))
        )
        is_secondary = (
            is_bracketed
            or (before.endswith(", or ") and "=" not in text[slice(*span)])
            or _REASON.search(before)
        )
        is_main = not (is_secondary or _is_aside(text, *span))
        return before.count("**") % 2 == 1 and is_main, is_main, span

    start, end = max([span for span in spans if span[1] > sentence] or spans, key=rank)
    if offset and start < 8:  # the end of an expression that is too long
        return None
    if re.search(r"(?<!\S)\d+\s+\d+\s+\Z", text[max(0, start - 40) : start]):  # 1 2 3
        return None
    if pages := re.fullmatch(r"\d+-(?=\d)(\d+)", text[start:end]):
        start += pages.start(1)
    return offset + start, offset + end


def _unstyled(text: str) -> str:
    for _ in range(3):
        text = _STYLE.sub(r"\1", text)
    text = _TEXT.sub(lambda match: match[1] if match[1] in ("e", "i") else f" {match[1]} ", text)
    text = " ".join(_DEGREES.sub(" ", _LAYOUT.sub(" ", text)).split()).rstrip(".。 ")
    text = re.sub(r" ?(?:\\?%|per ?cent\b)", r"\\%", text)
    return re.sub(r"\\[dtc]frac", r"\\frac", text)


def bare(expression: str) -> str:
    """An expression without its delimiters, fonts, currency and unit."""
    text = _unstyled(expression)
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
    spans = _numbers(text := _unstyled(content))  # "in 3 hours" is known by its unit
    main = [span for span in spans if not _is_aside(text, *span)]
    return [text[start:end] for start, end in main or spans]


def _words(text: str) -> list[Span]:
    return [word.span() for word in re.finditer(r"(?<![\\\w])(?!or\b|and\b)[A-Za-z]+", text)]


def _only_word(text: str) -> Span | None:
    return words[0] if len(words := _words(text)) == 1 else None


EXPRESSIONS = Notation(_values, _enclosed, _conclusion, marks())
WORDS = Notation(_words, _enclosed, _only_word, marks())  # for an answer such as "Monday"
