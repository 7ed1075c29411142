"""Telling patients by the paths of their volumes, and their folders from those of classes."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable

from outrigger_data.images.volumes.file_kinds import without_volume_suffix

_CHANNEL = re.compile(r"(?<=\d)_000\d$")
"""nnU-Net saves each of a case's sequences under its name with this suffix."""
_SUBJECT = re.compile(
    r"(?i)(?<![a-z])(sub-[a-z]*|(sub|subj|subject|pat|patient|participant|case)[-_ ]?)\d[a-z\d]*"
)
_SEQUENCE = re.compile(
    r"(?i)(?<![a-z\d])(t[12][a-z]{0,2}|flair|pd|dwi|dti|adc|swi|mra|bold|ct|pet|mri?|pre|post)"
    r"(?![a-z\d])"
)


def patient_in(path: str) -> str:
    """Return what the paths of one patient's volumes share.

    That is `sub-01` of BIDS and its like, in any folder; a numbered folder that is repeated in the
    file's name; or else the path without the name of a sequence, such as `t1` or `flair`.
    """
    if subject := _SUBJECT.search(path):
        return subject[0].casefold()
    folder, _, name = path.rpartition("/")
    own = folder.rpartition("/")[2]
    if re.search(r"\d{3}$", own) and name.startswith(own):
        return folder
    return _SEQUENCE.sub("", _CHANNEL.sub("", without_volume_suffix(path)))


def are_patients(folders: Iterable[Hashable], patients: Iterable[int]) -> bool:
    """Whether most folders hold one patient or one volume each, and so are no classes."""
    held: dict[Hashable, set[int]] = defaultdict(set)
    for folder, patient in zip(folders, patients, strict=True):
        if len(held[folder]) < 2:
            held[folder].add(patient)
    return 2 * sum(len(own) == 1 for own in held.values()) > len(held)
