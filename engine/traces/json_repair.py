"""This module repairs the JSON that PyTorch's profiler writes.

Its writer, Kineto, pastes names and values into a template without escaping or checking them. A string can therefore
hold raw quotes, backslashes and control characters, and a value can be empty or a bare word such as `inf`. Brackets and
commas are never added here, so a file that is cut short still fails to parse.
"""

import re
from itertools import takewhile

from engine.base.patterns import possessive

_LOOKAHEAD = 1 << 12
"""The number of characters after a string's first possible end that are searched for a better one."""

_GROWTH = 1.5  # of an unsettled text before it is scanned again, which keeps the work on a long string linear
_END = "\x01"  # marks the end of the file, and cannot be in the text once its control characters are spaces
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(1, 32)), b" " * 31)
_BACKSLASH = re.compile(rb'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?')

_STRING = r'"[^"\\\0]*+' + possessive(r'\\.[^"\\\0]*+') + '"'
_NOT_A_STRING = r"(?:[\d{\[]|-\d|true|false|null)"
_NEXT_ELEMENT = rf', *+(?:["}}\]]|{_NOT_A_STRING})'
_AFTER_BRACKET = rf" *+(?:[}}\]{_END}]|{_NEXT_ELEMENT})"
_ENDS_MEMBER = rf" *+(?:, *+(?:{_STRING} *+:|}})|}}{_AFTER_BRACKET})"
_ENDS_ELEMENT = rf" *+(?:{_NEXT_ELEMENT}|\]{_AFTER_BRACKET})"
_SOUND_STRING = rf"{_STRING}(?: *+: *+(?:(?={_NOT_A_STRING})|{_STRING}(?={_ENDS_MEMBER}))|(?={_ENDS_ELEMENT}))"
_SOUND = re.compile((possessive(rf'[^"]*+{_SOUND_STRING}') + r'[^"]*+').encode())
"""This pattern matches up to the first key or list element that is faulty, or that is too short yet to judge."""

_ESCAPED_STRING = re.compile(('"' + possessive(r'[^"\\]++|\\.') + '"').encode())
_KEY = re.compile(rf"({_STRING}) *+: *+".encode())
_BARE_WORDS = re.compile(rb"[-+\w.:<>/ ]*+(?=[,}])")
_MEMBER_END = re.compile(rf'"(?={_ENDS_MEMBER})'.encode())
_ELEMENT_OR_KEY_END = re.compile(rf'"(?={_ENDS_ELEMENT}| *+:)'.encode())
_NEXT_EVENT = re.compile(rb'{ *+"ph" *+:')
_EVENT_FIELD = re.compile(rb'", *+"(?:pid|tid|ph|cat|ts|dur|args)" *+:')
_UNESCAPED = re.compile(rb'(\\.)|["\\\0]')


class Repairer:
    """A repairer takes a file's UTF-8 in pieces, none of which may end within an escape sequence."""

    def __init__(self) -> None:
        self._held = b""
        self.unsettled_bytes = 0
        """The length of the text that could not be judged until more follows."""

    def feed(self, piece: bytes, is_last: bool) -> bytes:
        """Return the repaired text as far as it is settled."""
        if b"\\" in piece:
            piece = _BACKSLASH.sub(lambda found: found[0] if found[1] else b"\\\\", piece)
        text = self._held = self._held + piece.translate(_CONTROLS_TO_SPACES)
        if not is_last and len(text) < _GROWTH * self.unsettled_bytes:
            return b""
        length, parts, place = len(text), [], 0
        if is_last:
            text += _END.encode()
        while place < length:
            sound = _SOUND.match(text, place)
            assert sound  # it can match nothing
            parts.append(text[place : min(sound.end(), length)])
            place = sound.end()
            if place >= length or not (repair := _repaired(text, place, is_last)):
                break
            parts.append(repair[0])
            place = repair[1]
        self._held = text[place:length]
        if is_last:
            parts.append(self._held)
            self._held = b""
        self.unsettled_bytes = len(self._held)
        return b"".join(parts)


def _repaired(text: bytes, start: int, is_last: bool) -> tuple[bytes, int] | None:
    """Return the member or string at `start` as JSON, and where it ends, or None if the text ends too soon."""
    key = _KEY.match(text, start)
    if key is None:
        return _string(text, start, _ELEMENT_OR_KEY_END, False, is_last)
    if text.startswith(b'"', key.end()):
        value = _string(text, key.end(), _MEMBER_END, key[1] == b'"name"', is_last)
        return value and (key[0] + value[0], value[1])
    if words := _BARE_WORDS.match(text, key.end()):
        return key[0] + b"null", words.end()
    return (key[0], key.end()) if is_last or len(text) - key.end() > _LOOKAHEAD else None


def _string(text: bytes, start: int, ends: re.Pattern[bytes], is_name: bool, is_last: bool) -> tuple[bytes, int] | None:
    """Return the string that opens at `start`, escaped, and where it ends.

    Any quote that is followed by what can follow a string may close it. There are two signs of the right one: it
    leaves an even number of quotes inside, and, after a name, an event's field follows. The first with most is taken.
    """
    first, as_valid = ends.search(text, start + 1), _ESCAPED_STRING.match(text, start)
    if first is None:
        return None
    if not is_last and (as_valid is None or max(first.end(), as_valid.end()) + _LOOKAHEAD > len(text)):
        return None
    limit = first.end() + _LOOKAHEAD
    if next_event := _NEXT_EVENT.search(text, start + 1, limit):
        limit = next_event.start()
    if first.start() >= limit:
        return text[start:limit], limit  # its closing quote is lost, which is for the parser to refuse
    closings = takewhile(lambda place: place < limit, (found.start() for found in ends.finditer(text, first.start())))
    end, most_signs = first.start(), 0
    for place in closings:
        signs = (text.count(b'"', start + 1, place) % 2 == 0) + bool(is_name and _EVENT_FIELD.match(text, place))
        if signs > most_signs:
            end, most_signs = place, signs
        if signs == 1 + is_name:
            break
    escaped = _UNESCAPED.sub(lambda found: found[1] or b"\\u%04x" % found[0][0], text[start + 1 : end])
    return b'"' + escaped + b'"', end + 1
