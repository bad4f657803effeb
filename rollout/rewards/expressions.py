"""Finds numbers and formulas in prose, and picks the one that a reply concludes with.

It provides the notations with which final_answer.py searches. Text has been through `plain`.
"""

import re

from offbeat.rollout.rewards import spelling
from offbeat.rollout.rewards.final_answer import LONGEST_ANSWER, Notation, Span
from offbeat.rollout.rewards.spelling import FUNCTIONS, MULTIPLIER, MULTIPLIERS, POWER, UNIT

# Variables side by side, as in "ab + c". Short words and units are none.
_PRODUCT = (
    r"(?!(?:a[mnst]|[bhmw]e|[bm]y|[dgnst]o|i[fnst]|o[fknr]|u[ps]"
    r"|[ckm]m|[km][gl]|ft|hr|lb|oz|ln|pi)\b)"
    r"(?:[a-z]{2}|[a-d]{3}|[x-z]{3})(?![A-Za-z'])"
)
_TOKEN = re.compile(  # splits prose into the pieces of expressions. A piece's group names its kind
    r"(?P<formula>\$\$[^$]+\$\$|\\\[.{1,300}?\\\]|\\\(.{1,300}?\\\)"
    r"|(?<![\\\d])\$(?:(?![\s$])[^$\n]+(?<![\s\\])| [^$\n]+ )\$(?!\d))"
    r"|(?P<space>[ \t]+|\\[,;! ])"
    r"|(?P<number>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:[eE][-+]?\d+)?(?::\d+)*)"
    r"|(?P<other>\*\*|\\[()\[\]]|\\q?quad|</?[a-z_|]+>|->|=>|<<|>>|\\(?:Rightarrow|implies|to)\b)"
    r"|(?P<operator>[-+*/^=<>≈]|_(?=[\d{])|\\(?:times|cdot|div|ast|approx|[lgn]eq?|pm|in|cup)\b)"
    rf"|(?P<command>\\[A-Za-z]+|{FUNCTIONS}|{MULTIPLIER})"
    rf"|(?P<product>(?<!\d ){_PRODUCT}(?= ?\+| - [\w(]|\^|/\d)|(?:(?<=[+=])|(?<=[-+=] )){_PRODUCT}"
    rf"|(?<=\A ){_PRODUCT}(?=\.?(?:\n|\Z)))"
    rf"|(?P<word>[A-Za-z]{{2,}}+(?:-?\d+)?(?:/[a-z]+)*{POWER}|[A-Za-z]['\u2019][a-z]+"
    r"|i\.e\.|e\.g\.|(?<!\S)[aAI](?= (?!(?:or|and|is|for|if|when|where)\b)[a-z]{2}))"
    r"|(?P<open>[(\[{]|\\\{)|(?P<close>[)\]}]|\\\})"
    r"|(?P<symbol>[A-Za-z°]|\\?%|(?:\\?\$|[€£¥₹])(?= ?[-\d.])|!(?=[)}/.,]| [-+*/=a-z])"
    r"|(?<=\b[a-z])'+(?=\())"
    r"|.",
    re.S,
)
# A word that is part of no formula.
_PROSE = re.compile(rf"(?:^|[ (])(?!{FUNCTIONS}|{MULTIPLIER})[A-Za-z]{{2,}}[:,]? (?![-+=^/])")
_HAS_NUMBER = re.compile(r"\d|\\pi|\\infty")
_NO_CLAIM = re.compile(  # words before a number that is not offered: "not 5", "step 2"
    r"(?:(?:\bnot|cannot|n't)(?: be)?|\bnever|instead of|rather than|不是|\bstep)[ *$]*\Z"
    r"|\bI (?:can't|cannot|could not|couldn't|am unable)(?:(?! but )[^.,;:\n])*\Z",
    re.I,
)
_NO_RESULT = re.compile(  # an ending that gives up, finds no answer, or announces another step
    r"\b(?:(?:can't|cannot|unable to|impossible to) (?:be )?(?:determine|answer|solve)"
    r"|I (?:have|did|could)(?:n't| not) (?:find|found) (?:its|the) (?:exact )?(?:value|answer))"
    r"(?!.*\b(?:but|so)\b)[^.=\n]*+\W*(?:\Z|if you|please|could you)"
    r"|\bno (?:valid |real )?(?:answer|solution|maximum|minimum)s?(?: exists?)?\W*\Z"
    r"|\b(?:next|now),? (?:(?:we|I) (?:need|must|have to|will)|let)\b(?!.*(?:check|verif))\D*\Z",
    re.I | re.S,
)
# Numbers that a concluding sentence repeats from the question: "after 3 days", "each of the 4".
_CONTEXT = re.compile(
    r"(?i)\b(?:the|all|these|those|his|her|their|its|every|(?:after|before) \w+ing(?: away)?) \**\Z"
)
_DURING = re.compile(r"\b(?:after|in|over|for|during|within|across) \Z", re.I)
# In "9 workers finish the job in 8 days", the time is the result.
_TIME_TAKEN = re.compile(r"\b(?:finish|complet|fill|empt)\w*(?: [a-z]+){0,3} in \Z")
# Numbers that the answer is chosen from or compared with.
_COMPARED = re.compile(
    r"\b(?:among(?:st)?|(?:larg|small|great|bigg|high|low)(?:er than|est(?: \w+)? of)"
    r"|between|followed by|out of|other (?:two|numbers),?)(?: both| the numbers)? "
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
    r"|\b(?:(?:can|should|must) [a-z]+|needs?) \d+[a-z ]*,? (?:and|with|leaving|which leaves) "
    r"[a-z' ]*(?=\$?[\d.]+[a-z ]* (?:left|over|spare|extra)\b)"  # a remainder
)
# "9 pets: 5 cats and 4 dogs", up to the last number.
_BREAKDOWN = re.compile(r"\d\** [a-z]+\**: [^=:\d]*\d[^=:]* and \$?\Z")
# The start of a clause that gives a reason, unless a conclusion follows it.
_REASON = re.compile(r"[^\s.],? (?:since|because|assuming|given that) (?!.*\b(?:so|therefore)\b)")
_RESTATED = re.compile(r", or (?:about |approximately |roughly )?\Z")  # "1/3, or about 33%"
_SENTENCE_BREAK = re.compile(r"[.!?]\s|。|\n(?!(?:for|where|when|which) )")
# What may follow a conclusion without changing it.
_AFTERTHOUGHT = re.compile(
    r"(?:(?<=[.!。]\s)|(?<=\n))[ *#]*+(?:"
    r"(?:(?:quick |sanity |double[- ])?check|verif\w+|验算|检验)[ *]*[:\n]|as a (?:\w+ )?check\b"
    r"|(?:substituting|plugging|checking|(?:to|let me|let's) (?:double-)?(?:check|verify|confirm))"
    r"(?=.*(?:✓|✔|matches|checks out|\b(?:is |[.,] )correct\b|as (?:required|expected)))"
    r"|(?:we|you) can (?:check|verify|confirm) (?:this|it|that)|let me know|here's why"
    r"|(?:note[ *]*:|this assumes)(?:[^.=\n]|\.\d)*+\W*\Z"
    r"|if [^\n]* would [^\n]* instead\W*\Z"
    r"|\([A-Z][a-z]* [^()]*\)\W*\Z|\d\.\s*\Z)",
    re.I | re.S,
)
# Words that show that the working is not over.
_GOES_ON = re.compile(
    r"(?i)\b(?:wait|actually|but|(?:so|therefore|thus|hence|instead|total)(?=\D{0,200}+\d))\b"
)
# A first line that is only a number, or a number and its unit in bold, and then words.
_HEADLINE = re.compile(
    r"\s*+(?:\*\*(\$?-?\d[\d,]*(?:\.\d+)?%?)(?: [a-z]+){0,2}\.?\*\*\.?|(-?\d+(?:\.\d+)?)\n)"
    r" *\n\s*+\**[A-Z][a-z]"
)
_TIME_UNIT = re.compile(r" (?:second|minute|hour|day|week|month|year)|-[a-z]")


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
    if kinds[1] == "command" and re.fullmatch(rf"\\?{FUNCTIONS}", token[0]):  # 2x cos(x)
        return True
    takes_argument = (kinds[0] == "command" and last[0] not in MULTIPLIERS) or last[0] == "$"
    return takes_argument or (kinds[1] == "command" and kinds[0] != "symbol")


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
        follows_word = before[:1].isalpha() and after == " "
        is_operand = follows_word and token[0] in ("+", "*", "/", r"\times")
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
        if not (start - previous <= 1 and UNIT.search(f"1 {text[start:end][:40]}"))
    ]


def _is_aside(text: str, start: int, end: int) -> bool:
    nearby = max(0, start - 48)
    if _TIME_TAKEN.search(text, nearby, start):
        return False
    return bool(
        (_CONTEXT.search(text, nearby, start) and "=" not in text[start:end])
        or _is_compared(text, start, end)
        or any(
            start <= match.end() <= start + 3
            for match in _CIRCUMSTANCE.finditer(text, max(0, start - 60), end + 24)
        )
        or (_DURING.search(text, nearby, start) and _TIME_UNIT.match(text, end))
    )


def _is_compared(text: str, start: int, end: int) -> bool:
    """Whether a number is only compared. The last in "of 44 and 72, 72 is the largest" isn't."""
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
    """The reply's last number. Within its sentence, a bold number wins and an aside loses.

    A check or a remark at the end is skipped, and so is the explanation of a headline.
    """
    if (top := _HEADLINE.match(text)) and not _GOES_ON.search(text):
        return top.span(top.lastindex or 0)
    if _NO_RESULT.search(text, max(0, len(text) - LONGEST_ANSWER)):
        return None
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

    tail = text[sentence:]
    if re.search("[a-z]{2} ", tail) and tail[-1].isalnum() and text.count(f"{tail} ") > 2:
        return None  # cut off in a loop
    if parts := _BREAKDOWN.search(text, sentence, spans[-1][0]):
        spans = [span for span in spans if span[0] <= parts.start()] or spans

    def rank(span: Span) -> tuple[bool, bool, bool, Span]:
        before = text[sentence : span[0]]
        opens_bracket = text[span[0]] == "(" and not before.endswith((" is ", " at "))
        is_bracketed = opens_bracket or before.count("(") > before.count(")")
        is_restated = _RESTATED.search(before) and "=" not in text[slice(*span)]
        is_secondary = is_bracketed or is_restated or _REASON.search(before)
        is_main = not (is_secondary or _is_aside(text, *span))
        return before.count("**") % 2 == 1 and is_main, is_main, not is_secondary, span

    start, end = max([span for span in spans if span[1] > sentence] or spans, key=rank)
    if offset and start < 8:  # the end of an expression that is too long
        return None
    if re.search(r"(?<!\S)\d+\s+\d+\s+\Z", text[max(0, start - 40) : start]):  # 1 2 3
        return None
    if pages := re.fullmatch(r"\d+-(?=\d)(\d+)", text[start:end]):
        start += pages.start(1)
    return offset + start, offset + end


def _enclosed(content: str) -> list[str]:
    """The values in a box or a tag: all of it if it is one formula, or else each among words."""
    text = spelling.bare(content)
    if "\\begin" in text or not (_PROSE.search(text) and _HAS_NUMBER.search(text)):
        return [content.strip()]
    if re.search(r"\bor (?:more|less|fewer)\b", text):
        return [content.strip()]
    spans = _numbers(text := spelling.unstyled(content))  # "in 3 hours" is known by its unit
    main = [span for span in spans if not _is_aside(text, *span)]
    return [text[start:end] for start, end in main or spans]


def _words(text: str) -> list[Span]:
    return [word.span() for word in re.finditer(r"(?<![\\\w])(?!or\b|and\b)[A-Za-z]+", text)]


def _only_word(text: str) -> Span | None:
    return words[0] if len(words := _words(text)) == 1 else None


EXPRESSIONS = Notation(_values, _enclosed, _conclusion)
WORDS = Notation(_words, _enclosed, _only_word)  # for an answer such as "Monday"
