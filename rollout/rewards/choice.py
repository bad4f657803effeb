"""`reward=choice`: finds the letter that a reply picks in a multiple-choice question."""

import re
import unicodedata

from offbeat.rollout.api import Episode, Task, evaluator
from offbeat.rollout.rewards.final_answer import LONGEST_ANSWER, Notation, Span, final_answers

# A letter that names an option. Those in "A bit unclear" and "I think" name none, and a small
# letter needs a bracket or a line's end.
_LETTER = re.compile(
    r"(?<![A-Za-z\d'\u2019\\°-])(?<!\d )(?:[B-HJ-Z]|[AI](?! (?!(?:because|since|as|is|and|or"
    r"|but|so|which|with|for|seems|fits|given|based)\b)[a-z]))(?![A-Za-z\d'\u2019]|-\w|\.[A-Za-z]\.)"
    r"|(?<![^\s(*{])[a-j](?=\)|[.*}]*[ \t]*(?:\n|\Z)| or [a-j]\b)"
)
_FONT = re.compile(r"\\(?:text[a-z]*|math[a-z]+|boldsymbol|bf|rm)\b ?")  # LaTeX's, as \textbf
_STATEMENTS = (  # further marks of an answer: "the best option is", "I choose", "B is correct"
    r"|(?P<option>\b(?:correct|right|best|final|my|closest|most \w{1,15}) "
    r"(?:option|choice|letter|one|statement|response|match)[ *]{0,3}(?::|(?:is|would be)\b)"
    r"|\b(?:I|we)(?:'ll|'d| will| would)? (?:choose|pick|select|go with)\b"
    r"|\b(?:matches|corresponds to|is) (?=[*]{0,2}(?:option|choice)\b)|[故应题]选)"
    r"|(?<![\w'])(?-i:(?P<verdict>[A-Z]))[)*]{0,3}(?: \([^()\n]{1,60}\))? "
    r"(?:(?:is|must be|seems) (?:the |my )?(?:only )?(?:correct|right|best|answer)"
    r"|the (?:correct|right|best) (?:answer|choice)|best [a-z]+[^s\W]s|(?:fits|matches) best)\b"
    r"(?! (?:only|if|but|when|about|in|for)\b|,? but|\?)"
)
_OPTION_LINE = re.compile(  # a line that starts with an option's letter: "- **B.** Paris"
    r"^[ \t*_(\[#>$-]{0,9}(?:(?:Option|Choice) \(?)?([A-Z]|[a-j](?=[.)]?\s*\Z|\)))"
    r"(?:[):\]*$]|\.(?![A-Za-z]\.)|,| - |[ \t]*$)",
    re.M,
)
_CONCLUDED = re.compile(  # a letter that ends the reply as its conclusion: "so it must be (B)."
    r"(?:\b(?i:so|thus|therefore|hence|it is|it's|actually|(?:must|should) be|option|choice"
    r"|statement|(?:leaves|leaving)(?: us with)?|left with)[ ,:*(]{1,5}|\*\*\(?|\bis \()([A-Z])"
    r"(?:(?: is true)?[.)*]{0,4}|(?:[.):]| - )[^.\n]{1,80}\.?\*{0,2})\Z"
)
_SINGLED_OUT = re.compile(  # the last sentence: "Only (E) explains it", "So B is the most likely"
    r"\b(?i:only|(?:so|thus|therefore),?(?=.{,14} is the most))(?: option| choice)? [*(]{0,3}"
    r"([A-Z])[)*]{0,3} (?!fails|is left)[a-z]+s\b[^A-Z.]*\.\Z"
)
_CALLED_CORRECT = re.compile(r"(?i)(?:.*[.:(—-])?[ *]*(?:this is )?correct\b|.*[✓✔✅]")
_REJECTED = re.compile(r"(?i)\b(?:wrong|incorrect|false|not)\b")


@evaluator
def choice(task: Task, episode: Episode) -> bool:
    return chosen_letter(episode.reply) in [answer.strip().upper() for answer in task.answers]


def chosen_letter(reply: str) -> str | None:
    """The letter that the reply picks. None if it names no option, or several."""
    text = _FONT.sub("", unicodedata.normalize("NFKC", re.sub(" ?[\u2013—] ?", " - ", reply)))
    letters = {letter.upper() for letter in final_answers(text, _LETTERS)}
    return letters.pop() if len(letters) == 1 else None


def _letters(text: str) -> list[Span]:
    return [match.span() for match in _LETTER.finditer(text)]


def _enclosed(content: str) -> list[str]:
    """The letters in a box or a tag. If one leads, the rest is its option's text."""
    content = re.sub(r"[{}]|\\[ ,;]", " ", content).strip()
    if re.match(r"\W*[A-Za-z] *[.):] +(?![A-Z]\b|\()", content):
        return final_answers(f"Answer: {content}", _LETTERS)
    return [content[start:end] for start, end in _letters(content)]


def _conclusion(text: str) -> Span | None:
    """The one option called correct, the letter that ends the reply, or a lone option's line."""
    text = text.rstrip()
    lines = list(_OPTION_LINE.finditer(text))
    last_line = text.rfind("\n") + 1
    is_listed = len({line[1] for line in lines}) > 1
    ticked = [line for line in lines if _CALLED_CORRECT.match(text, line.end(), line.end() + 200)]
    if is_listed and len(ticked) == 1:
        return ticked[0].span(1)
    if lines and lines[-1].start() == last_line and is_listed:
        if [line.start() for line in lines if "**" in line[0]] == [0]:
            return lines[0].span(1)  # a headline, above the options that it rejects
        # After a list of the options, one of them is named again.
        is_repeated = lines[-1][1] in [line[1] for line in lines[:-1]]
        return lines[-1].span(1) if is_repeated else None
    ending = max(last_line, len(text) - LONGEST_ANSWER)
    end = _CONCLUDED.search(text, ending)
    if not end and (is_listed or not lines):
        end = _SINGLED_OUT.search(text, ending)
    if end and not _REJECTED.search(text, max(last_line, end.start() - 8)):
        return end.span(1)
    if not lines or is_listed:
        return None
    line = lines[0]
    is_at_an_end = not text[: line.start()].strip() or line.start() == last_line
    is_rejected = re.match(r"\W*is (?:wrong|incorrect|not)", text[line.end() : line.end() + 20])
    return line.span(1) if is_at_an_end and not is_rejected else None


_LETTERS = Notation(_letters, _enclosed, _conclusion, _STATEMENTS)
