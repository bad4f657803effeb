"""Finds a reply's final answer, for the rewards `number`, `math` and `choice`.

1. The last mark that holds a value wins. A mark is a box, an answer tag, a JSON field, `####` or
   a phrase such as "the answer is".
2. A reply with no mark, or one that takes its last mark back, is read by its conclusion.
3. Values that are offered beside the chosen one, as in "3 or 5", are returned with it. A grader
   wants all of them to be right, so a hedge scores 0.

The search never sees the right answer, so a reply gets one guess. It makes one pass for the marks
and reads a bounded stretch around a bounded number of them, so its time is linear.
"""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

LONGEST_ANSWER = 1000  # characters
_MOST_MARKS = 32
_MOST_VALUES = 16
_NEARBY = 240  # characters

Span = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Notation:
    """How one kind of answer is written: a number or formula, a word, or an option's letter."""

    values: Callable[[str], list[Span]]  # every value in some prose
    enclosed: Callable[[str], list[str]]  # the values that a box or a tag offers
    conclusion: Callable[[str], Span | None]  # the value that prose with no mark ends on
    more_marks: str = ""  # alternatives to add to `_MARKS`. A group `verdict` is a mark's own value


@dataclass(frozen=True, slots=True)
class _Found:
    start: int
    end: int
    values: list[str]
    kind: str = ""  # the group of `_MARKS` that found it. Empty for a conclusion


_BOX = r"\\(?:boxed|fbox|framebox)(?![a-z])\s?"
# "Answer" in languages that write a decimal comma, and in some that don't.
EUROPEAN_ANSWER = r"\b(?:antwort|réponse|respuesta|resposta|risposta|antwoord|ответ)"
_ASIAN_ANSWER = r"(?:答案?|答え|正解|정답|उत्तर)"
_MARKS = (  # a group for each kind: \boxed, <answer>, "answer":, ####, Answer:, the answer is
    rf"(?P<box>{_BOX})"
    r"|(?P<tag><(?:final[_ ]?)?answer>|<\|begin_of_box\|>|\[answer\])"
    r"""|(?P<field>["'](?:final[_ ]?|correct_)?(?:answer|choice)["']\s{0,9}:\s{0,9})"""
    r"|(?P<hashes>(?<!#)####(?![ *]{0,9}(?:\d+[.):] +\S|[a-z]{2}|#)))"
    r"|(?P<label>\b(?:final[ _](?:answer|result)|answer)[ *_]{0,9}(?:\([\w ]{1,20}\)[ *]{0,3})?"
    r"(?:[:=\n]|-\s)"
    rf"|(?:{EUROPEAN_ANSWER}(?: \w{{1,12}})?|{_ASIAN_ANSWER})[ *]{{0,3}}[:】])"
    r"|(?P<phrase>\banswer(?: (?:to|for) [^.:\n]{1,40}?|,? (?:here|then|now|therefore),?)?"
    r"[ *_]{1,5}"
    r"(?:is|(?:must|should|would|will) be)\b|答案(?:应该?)?[是为]|(?:答え|正解)は|정답은"
    rf"|(?:{EUROPEAN_ANSWER}|\b(?:opción|opção|opzione))(?: \w{{1,12}})? "
    r"(?:ist|lautet|est|es|é|è|is)\b)"
)
_TAG_END = re.compile(r"</(?:final[_ ]?)?answer>|<\|end_of_box\|>|\[/answer\]|\Z", re.I)
_JSON_VALUE = re.compile(r""""((?:[^"\\]|\\.)*)"|'([^']*)'|(\[[^\]]*\]|[^,}\n]*)""")
_SENTENCE_END = re.compile(r"[.!?](?=\s+\S)|[\n。]")
# "If the answer is 5" and "a common wrong answer is 5" state nothing.
_SUPPOSED = re.compile(
    r"\b(?:if|whether|unless|suppose|assum\w+|thought|wrong|doubt|nor|incorrect|tempting|trap"
    r"|(?:might|may|could|students|people|many|some) (?:think|say)|(?:don't|not) (?:think|believe)"
    r"|naive|common|previous|earlier|initial|original|first|distractor)"
    r"(?: (?:that|the|our|my|final|correct|option|choice))* ?\(?\Z",
    re.I,
)
# Nor does "If the fee were waived, the answer would be 5", or "To check the answer: 5 + 3 = 8".
_NO_STATEMENT = re.compile(
    r"(?i)\bif\b[^.\n]*\banswer would be\Z|\b(?:step.by.step|(?:(?:check|verify)(?:ing)?"
    r"|(?:(?-i:To)|how \w+) (?:find|get|got|calculate)) (?:the|our|my|this)) answer\W*\Z"
)
# The last of several cases, up to its value: "If it is simple: 5. If it is compound: ".
_LAST_CASE = re.compile(
    r"(?i)\b(?:if|with) [^.:,=\n]++[:,][^.\n]{0,30}(?-i:[\dA-Z]).{0,12}[.\n]"
    r"\W*+(?:if|without) [^.:,=\n]++[:,](?:\W|then?|it|answer|is)*+\Z"
)
_CLOSING_OFFER = re.compile(r"(?:Would you like|Do you want|Let me know|Feel free)\b.*\s*\Z")
_LEAD = re.compile(  # what may stand between a mark and its value: "is clearly **option (B"
    r"(?:[\s*_:}`\"'>,~≈→✅]|\b(?:therefore|thus|then|indeed|still|clearly|simply|just|actually"
    r"|about|approximately|exactly|most|likely|probably|definitely|option|choice|letter|either"
    r"|la|de|donc|also|réponse|opción|(?:a )?(?:letra|alternativa|opção))\b"
    r"|选项|[$(\[{]|\\[(\[]|\\\w+\{)*+",
    re.I,
)
_TAKEN_BACK = re.compile(  # words right after an answer that withdraw it: "No, wait"
    r"(?:\W|\b(?:wait|but|hmm+|oh|oops|sorry|actually|no|however)\b)*?"
    r"(?:no,? wait|wait\W{1,3}no\b|actually,? no[,.!]|scratch that|correction:"
    r"|I (?:made an? (?:mistake|error)|forgot|overlooked|mis(?:read|counted|calculated))"
    r"|(?:that|this|which)?(?:'s|\bis|\bwas) (?:wrong|incorrect|not (?:right|correct))"
    r"|actually,? it(?:'s| is| should be))",
    re.I,
)
# A doubt, and then another value: "Wait, that ignores friction. Actually it's 5."
_CORRECTED = re.compile(
    r"\W*+(?:(?:but|oh)\W++)?(?:wait|hmm+|oops|hold on)\b.*?"
    r"\b(?:actually,? it(?:'s| is| should be)|(?:it|so the \w+)(?:'s| is) (?:actually|really)) ",
    re.I | re.S,
)
# The links that make a value before the answer a guess too: "3, or the answer is 5".
_SECOND_GUESS = re.compile(r"(?i)\b(?:or|otherwise|(?:but|though) it \w+ (?:\w+ )?be)\b|或")
_OR = re.compile(  # the text between two alternatives: "3 apples, or maybe 5"
    r"\W*+(?:\w++(?:[^\w.\n]|\.(?=\d))*+){0,6}?(?:\.\s*+)?"
    r"(?:\b(?:or|otherwise|maybe|perhaps|possibly|(?:could|might|may) (?:also |just |even )?be"
    r"|alternatively,? (?:it|the answer))\b|或者?)"
    r"(?:\W|\b(?:maybe|perhaps|possibly|even|else|also|it|is|s|be|could|might|the|final|answer"
    r"|option|choice|alternatively)\b)*+",
    re.I,
)
# The text between two items of a list, and the text that must follow the second.
_AND = re.compile(r"[ *)\]]*+(?:[,;/&、和] *+(?:and)?|and|to)(?:[ *(\[]|option)*+", re.I)
_CLAUSE_END = re.compile(r"[ *)\]]*+(?:[.,;/\n。<]|\Z|and\b|or\b)")
_IN_A_ROW = re.compile(r"(?:\d+|[A-Z])[)\]]?(?: *(?:\n|\Z)| ?\(?(?:\d+|[A-Z])\b)")  # A B C
_BETWEEN_MARKS = re.compile(r"(?:\W|\band\b|\b\w ?=)*+")  # as in \boxed{2} and y = \boxed{3}
# LaTeX's delimiters and gaps, and the opening of a \text that holds only words.
_DECORATION = re.compile(r"\\?\$|\\[()\[\],; ]|\\q?quad|\\text\{(?=[a-z, ]*\})")
_MEASURE = re.compile(  # the unit after a value. "3 hours 20 minutes" has one of its own
    r"[ *}]*(%|(?:hours?|minutes?|years?|feet) (?=(?:and )?\d)"
    r"|(?:percent|cent|dollar|second|minute|hour|day|week|month|year|inch|feet|foot|yard"
    r"|mile|ounce|pound|ton(?=s?\b)|cup|pint|quart|gallon|dozen|degree|radian"
    r"|(?:kilo|centi|milli)?(?:met|gram|lit))|[kcm]?[mg]\b)"
)


def final_answers(reply: str, notation: Notation) -> list[str]:
    """What the reply offers as its final answer: one value, several, or none."""
    recent = list(deque(re.finditer(_MARKS + notation.more_marks, reply, re.I), _MOST_MARKS))
    unmarked_from = 0
    while recent:
        if (found := _read_mark(reply, mark := recent.pop(), notation)) is None:
            continue
        if taken_back := _TAKEN_BACK.match(reply, found.end, found.end + 80):
            unmarked_from = taken_back.end()
            break
        if corrected := _corrected(reply, found.end, notation):
            return _with_neighbours(reply, corrected, notation)
        listed = _listed_before(reply, mark, found, recent, notation)
        return listed + _with_neighbours(reply, found, notation)
    return _concluded(reply[unmarked_from:], notation)


def has_box(text: str) -> bool:
    return re.search(_BOX, text) is not None


def _concluded(text: str, notation: Notation) -> list[str]:
    if offer := _CLOSING_OFFER.search(text, max(0, len(text) - _NEARBY)):
        text = text[: offer.start()]
    if (span := notation.conclusion(text)) is None:
        return []
    return _with_neighbours(text, _Found(*span, [text[slice(*span)]]), notation)


def _corrected(reply: str, start: int, notation: Notation) -> _Found | None:
    """The value that replaces a marked one, if the reply goes on to doubt that."""
    if not (doubt := _CORRECTED.match(reply, start, start + _NEARBY)):
        return None
    text = reply[doubt.end() : doubt.end() + LONGEST_ANSWER]
    if (span := _leading_value(text, notation)) is None:
        return None
    return _Found(doubt.end() + span[0], doubt.end() + span[1], [text[slice(*span)]], "phrase")


def _leading_value(text: str, notation: Notation) -> Span | None:
    lead = _LEAD.match(text).end()  # type: ignore[union-attr]
    return next((span for span in notation.values(text)[:1] if span[0] <= lead), None)


def _read_mark(reply: str, mark: re.Match[str], notation: Notation) -> _Found | None:
    """The values that a mark holds. None if it holds none, so that an earlier mark counts."""
    kind, start = mark.lastgroup or "", mark.end()
    text = reply[start : start + LONGEST_ANSWER]
    if kind in ("box", "tag", "field"):
        if (inside := _inside(kind, text)) is None:  # cut off, or too long
            return _Found(mark.start(), len(reply), [], kind)
        content, length = inside
        if not content.strip(" \n.…"):
            return None
        is_working = kind != "box" and re.search(r"[a-z]{2}.*(?:\. |\n)", content.strip())
        values = _concluded(content, notation) if is_working else []
        values = values or notation.enclosed(content)
        if kind == "tag" and length == len(content) and not notation.values(content):
            return None  # the tag is only mentioned
        return _Found(mark.start(), start + length, values, kind)
    if _SUPPOSED.search(reply, max(0, mark.start() - 40), mark.start()):
        return None
    if _NO_STATEMENT.search(reply, max(0, start - _NEARBY), start):
        return None
    if kind == "verdict":
        return _Found(mark.start(), mark.end(), [mark["verdict"]], kind)
    span = _leading_value(text, notation)
    if span and re.match(r"\d\. +\S.*\n+\s*\d\. ", text[span[0] :]):
        return None  # a numbered list of steps
    # A label may be followed by a sentence. At the very start of a reply, that is the working.
    if span is None and kind == "label" and (mark.start() > 4 or "final" in mark[0].lower()):
        end = _SENTENCE_END.search(text, _LEAD.match(text).end())  # type: ignore[union-attr]
        span = notation.conclusion(text[: end.end() if end else None])
    if span is None:
        return None
    return _Found(start + span[0], start + span[1], [text[slice(*span)]], kind)


def _inside(kind: str, text: str) -> tuple[str, int] | None:
    """What a box, tag or field holds, and how much of the text it takes up."""
    if kind == "tag":
        end = _TAG_END.search(text)
        is_complete = end and (end[0] or len(text) < LONGEST_ANSWER)
        return (text[: end.start()], end.end()) if end and is_complete else None
    if kind == "field":
        field = _JSON_VALUE.match(text)
        return field and (field[field.lastindex or 0].replace("\\\\", "\\"), field.end())
    if not text.startswith("{"):
        content = re.split(r"\$|\s", text, maxsplit=1)[0]
        return content, len(content)
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[1 : brace.start()], brace.end()
    return None


def _listed_before(
    reply: str, mark: re.Match[str], found: _Found, earlier: list[re.Match[str]], notation: Notation
) -> list[str]:
    """The values of marks that lead up to this one with nothing but "or", "and" or a comma."""
    values: list[str] = []
    for other in reversed(earlier):
        if other.lastgroup != found.kind:
            continue
        before = _read_mark(reply, other, notation)
        if before is None or not 0 <= mark.start() - before.end <= _NEARBY:
            break
        link = _undecorated(reply[before.end : mark.start()])
        link = re.sub(r"(?i)\b(?:the|option|\w ?=)(?!\w)", "", link)
        if not (_BETWEEN_MARKS.fullmatch(link) or _OR.fullmatch(link)) or "=" in link:
            break
        if _is_restated(reply, before.end, found.end):
            break
        values, mark = before.values + values, other
    return values


def _with_neighbours(reply: str, found: _Found, notation: Notation) -> list[str]:
    """The found values, and those that the prose on either side offers as well."""
    values = list(found.values)
    after, end = _undecorated(reply[found.end : found.end + _NEARBY]), 0
    is_next = True
    for start, stop in notation.values(after)[:_MOST_VALUES]:
        link = after[end:start]
        is_joined = _AND.fullmatch(link) and _CLAUSE_END.match(after, stop)
        is_in_a_row = not link.strip(" \n()[]") and _IN_A_ROW.match(after, start)
        is_offered = bool(is_joined or is_in_a_row or _OR.fullmatch(link))
        # An option's own text may hold values: "(B) vitamin A or (C) vitamin D".
        is_next = is_offered and (is_next or after.startswith(")", stop))
        if not is_next:
            continue
        if _is_restated(reply, found.end + end, found.end + stop):
            break
        values.append(after[start:stop])
        end = stop
    offset = max(0, found.start - _NEARBY)
    before = _undecorated(reply[offset : found.start])
    if _LAST_CASE.search(before):
        return []
    start = len(before)
    for first, stop in reversed(notation.values(before)[-_MOST_VALUES:]):
        link, value = before[stop:start], before[first:stop]
        follows_list = (
            " " in link
            and "to" not in link
            and _AND.fullmatch(link)
            and ("=" not in "".join([value, *values]) or _are_roots(value, link, values))
            and (found.kind == "verdict" or (not found.kind and _CLAUSE_END.match(after)))
        )
        is_choice = _OR.fullmatch(link) and _SECOND_GUESS.search(link)
        if not (follows_list or is_choice) or has_box(before[max(0, first - 8) : stop]):
            break
        if _is_restated(reply, offset + stop, found.end):
            break
        values.insert(0, value)
        start = first
    return values


def _are_roots(first: str, link: str, later: list[str]) -> bool:
    """Whether equations give values of one unknown, as "x = 2 and x = 3" does."""
    unknowns = {_undecorated(text).partition("=")[0].strip() for text in (first, later[0])}
    return ("and" in link or len(later) > 1) and len(unknowns) == 1


def _undecorated(text: str) -> str:
    """The text with spaces for LaTeX's delimiters and gaps, so that positions stay the same."""
    return _DECORATION.sub(lambda match: " " * len(match[0]), text)


def _is_restated(reply: str, first_end: int, second_end: int) -> bool:
    """Whether two values have different units, as in "90 minutes, or 1.5 hours"."""
    units = []
    for end in (first_end, second_end):
        before = reply[max(0, end - 16) : end]
        if measure := _MEASURE.match(_undecorated(reply[end : end + 24])):
            units.append(measure[1].replace("percent", "%").replace("foot", "feet"))
        elif before.rstrip("}$").endswith("%"):
            units.append("%")
        elif re.search(r"\$[\d,.]+\}?\Z", before):
            units.append("dollar")
        elif "%" in units and re.search(r"(?:\b0\.\d+|\d/\d+|\}\{\d+\})\Z", before):
            units.append("share")
    return len({*units}) == 2
