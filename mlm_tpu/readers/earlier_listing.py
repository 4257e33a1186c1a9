"""The files that the first release found for a source. A run that it began resumes on these, so this never changes.

It read all splits and most metadata of a folder, and took a path that did not exist whole for a pattern throughout.
"""

import glob
import os
import re

from mlm_tpu.config.sources import Source
from mlm_tpu.errors import UserError
from mlm_tpu.readers import patterns
from mlm_tpu.readers.demo import demo_file
from mlm_tpu.readers.hf_datasets import find_dataset_files
from mlm_tpu.readers.hub import Hub
from mlm_tpu.readers.outputs import Outputs
from mlm_tpu.readers.sources import DEMO, Listing
from mlm_tpu.storage import Location, locate

_IGNORED_IN_FOLDERS = re.compile(r"(README|LICEN[CS]E)(\..*)?|_SUCCESS")


def list_source_as_first_released(source: Source, key: str, outputs: Outputs, hub: Hub) -> Listing:
    """What runs have written since is left out: it was not there when the run began."""
    files: list[Location] = []
    for path in source.paths:
        dataset_files = [demo_file()] if path == DEMO else find_dataset_files(path, source, key, hub)
        if dataset_files is not None:
            files += dataset_files
            continue
        for pattern in [path] if locate(path).exists() else patterns.expand_ranges(path):
            found = _files_of(pattern, outputs)
            if not found:
                raise UserError(f"{key}: no file is found at {pattern}.\nCheck the path.")
            patterns.require_regular_files(found)
            files += map(locate, found)
    return Listing(list(dict.fromkeys(files)))


def _files_of(pattern: str, outputs: Outputs) -> list[str]:
    root = patterns.literal_prefix(patterns.absolute(pattern))
    if locate(pattern).exists():
        root = str(locate(pattern))
        matches = [root]
    elif pattern.startswith(patterns.BUCKET_PREFIX):
        matches = patterns.matches(pattern)
    else:
        matches = [os.path.abspath(match) for match in glob.glob(os.path.expanduser(pattern), recursive=True)]

    files = set()
    for match in matches:
        for file in patterns.files_at(match):
            is_ignored = file != match and _IGNORED_IN_FOLDERS.fullmatch(os.path.basename(file))
            if not is_ignored and not outputs.holding(file, root, only_entries=True):
                files.add(file)
    return sorted(files)
