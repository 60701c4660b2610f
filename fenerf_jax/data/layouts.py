"""Detects a dataset's directory layout, and pairs its photos and masks by name."""

import collections
import hashlib
import os
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import fsspec
from etils import epath

from fenerf_jax.class_sets import CLASS_IDS
from fenerf_jax.errors import UserError
from fenerf_jax.io.paths import resolve_path
from fenerf_jax.utils.console import print_message

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".avif", ".heic", ".heif", ".hif"),
)
_SYSTEM_FILENAMES = ("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx")
_MAX_SEARCH_DEPTH = 2

type _MaskFiles = str | dict[int, str]  # one file, or one binary file for each class id


class Layout(NamedTuple):
    """A layout's name, and the names of its two subdirectories."""

    name: str
    photos: str
    masks: str


_CELEBAMASK_LAYOUT = Layout("CelebAMask-HQ", "CelebA-HQ-img", "CelebAMask-HQ-mask-anno")
_LAYOUTS = (
    _CELEBAMASK_LAYOUT,
    Layout("released FENeRF", "celebahq_mask_img", "celebahq_mask_mask"),
    Layout("pairs", "images", "masks"),
    Layout("FFHQ", "images1024x1024", "masks"),
    Layout("FFHQ", "thumbnails128x128", "masks"),
)


class Pair(NamedTuple):
    """The paths of a photo and its mask, relative to the dataset's root."""

    photo: str
    mask: _MaskFiles


class FileListing(NamedTuple):
    """The files under a directory, by relative path and sorted."""

    images: dict[str, tuple[int, str]]  # (size in bytes, modification time)
    ignored_files: list[str]  # hidden, or not images


@dataclass(frozen=True)
class DatasetListing:
    """The files of a dataset. Paths are relative to `root`."""

    root: epath.Path
    layout: Layout
    pairs: tuple[Pair, ...]
    unpaired: tuple[str, ...]
    ignored_files: tuple[str, ...]
    identity: str  # a digest of the photos' names and sizes, so it survives a move or a copy
    fingerprint: str  # a digest of the root and of every image's name, size and modification time

    def get_mask_paths(self, pair: Pair) -> epath.Path | dict[int, epath.Path]:
        """Returns the absolute path or paths of a mask, as `read_mask` accepts them."""
        if isinstance(pair.mask, str):
            return self.root / pair.mask
        return {class_id: self.root / name for class_id, name in pair.mask.items()}

    def report_unpaired(self) -> None:
        """Prints every unpaired file to stderr."""
        _report_skipped_files(self.unpaired, "without a matching photo or mask")

    def report_skipped(self) -> None:
        """Prints every unpaired or ignored file to stderr."""
        self.report_unpaired()
        report_ignored_files(self.ignored_files)


def report_ignored_files(names: Iterable[str]) -> None:
    """Prints the ignored files to stderr, except the metadata of operating systems and tools."""
    user_files = [name for name in names if not _is_metadata_file(name)]
    _report_skipped_files(user_files, "with an unsupported type or name")


def list_pairs(path: os.PathLike[str] | str) -> DatasetListing:
    """Returns the listing of the dataset in or just below `path`. Opens no image."""
    root, layout = _locate_dataset(path)
    photo_files, mask_files = list_files(root / layout.photos), list_files(root / layout.masks)
    pairs, unpaired = _match_pairs(root, layout, photo_files.images, mask_files.images)
    ignored_files = [f"{layout.photos}/{name}" for name in photo_files.ignored_files]
    ignored_files += [f"{layout.masks}/{name}" for name in mask_files.ignored_files]
    if layout == _CELEBAMASK_LAYOUT:
        unknown_names = (name for name in mask_files.images if not _parse_class_filename(name))
        ignored_files += [f"{layout.masks}/{name}" for name in unknown_names]
    return DatasetListing(
        root=root,
        layout=layout,
        pairs=tuple(pairs),
        unpaired=tuple(unpaired),
        ignored_files=tuple(ignored_files),
        identity=compute_digest([(name, size) for name, (size, _) in photo_files.images.items()]),
        fingerprint=compute_digest(os.fspath(root), photo_files.images, mask_files.images),
    )


def find_layout(path: os.PathLike[str] | str) -> tuple[epath.Path, Layout] | None:
    """Returns (root, layout) by a breadth-first search from `path`. The masks may be missing."""
    directories = [resolve_path(path)]
    for _ in range(1 + _MAX_SEARCH_DEPTH):
        matches = [(root, layout) for root in directories if (layout := _detect_layout(root))]
        if len(matches) > 1:
            names = ", ".join(os.fspath(root) for root, _ in matches[:3])
            raise UserError(f"{path} contains several datasets ({names}); specify one of them.")
        if matches:
            return matches[0]
        directories = [child for parent in directories for child in _list_subdirectories(parent)]
    return None


def list_files(directory: epath.Path) -> FileListing:
    """Returns the files under `directory`, recursively."""
    images, ignored_files = {}, []
    for name, entry in _list_entries(directory).items():
        if name.startswith((".", "__MACOSX")):
            ignored_files.append(name)
        elif name.lower().endswith(_IMAGE_SUFFIXES):
            images[name] = (entry["size"], str(entry.get("mtime") or entry.get("updated")))
        elif (directory / name).is_dir():
            nested = list_files(directory / name)
            images |= {f"{name}/{file}": stat for file, stat in nested.images.items()}
            ignored_files += [f"{name}/{file}" for file in nested.ignored_files]
        else:
            ignored_files.append(name)
    return FileListing(dict(sorted(images.items())), sorted(ignored_files))


def index_by_stem(directory: epath.Path, names: Iterable[str]) -> dict[str, str]:
    """Returns `names` keyed by normalized stem. Raises if two of them have the same stem."""
    names_by_stem: dict[str, str] = {}
    for name in names:
        if (duplicate := names_by_stem.setdefault(_normalize_stem(name), name)) != name:
            raise UserError(
                f"{directory / duplicate} and {name} have the same name, ignoring extensions and "
                "leading zeros; remove one of them."
            )
    return names_by_stem


def compute_digest(*values: object) -> str:
    """Returns 16 hexadecimal digits of the SHA-256 of `repr(values)`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _locate_dataset(path: os.PathLike[str] | str) -> tuple[epath.Path, Layout]:
    """Returns `find_layout(path)`. Raises unless both photo and mask directories exist."""
    if not (directory := resolve_path(path)).is_dir():
        raise UserError(
            f"The data directory {directory} does not exist. Put the faces there (see "
            "data/README.md), or specify another: in training, --config.data.path=DIRECTORY."
        )
    if not (match := find_layout(directory)):
        hint = f" Did you mean {directory.parent}?" if _detect_layout(directory.parent) else ""
        raise UserError(
            f"The data directory {directory} contains no dataset; expected images/ with masks/, "
            f"or a public dataset as downloaded (see docs/data.md).{hint}"
        )
    root, layout = match
    if (root / layout.masks).is_dir():
        return root, layout
    if layout == _CELEBAMASK_LAYOUT:
        raise UserError(f"{root} has no {layout.masks}/; unpack the whole download.")
    command = ["fenerf", "parse", "PARSER", str(root), "--out", str(root / layout.masks)]
    raise UserError(
        f"{root} has photos but no {layout.masks}/. Create the masks with `{shlex.join(command)}`."
    )


def _match_pairs(
    root: epath.Path, layout: Layout, photo_names: Iterable[str], mask_names: Iterable[str]
) -> tuple[list[Pair], list[str]]:
    """Returns (pairs sorted by stem, unpaired files), with paths relative to `root`."""
    photos = _index_subdirectory(root, layout.photos, photo_names)
    masks: dict[str, _MaskFiles] = {}
    if layout == _CELEBAMASK_LAYOUT:
        masks |= _group_class_files(f"{layout.masks}/{name}" for name in mask_names)
    else:
        masks |= _index_subdirectory(root, layout.masks, mask_names)
    if photos.keys().isdisjoint(masks):  # Only one of the two may be split into subdirectories.
        photos, masks = _index_by_basename(photos), _index_by_basename(masks)
    stems = photos.keys() & masks.keys()
    if not stems:
        raise UserError(
            f"The data directory {root} has {len(photos)} photos and {len(masks)} masks, but no "
            "pair; expected a photo and its mask to have the same name."
        )
    unpaired = [photos[stem] for stem in sorted(photos.keys() - stems)]
    for stem in sorted(masks.keys() - stems):
        mask = masks[stem]
        unpaired.append(mask if isinstance(mask, str) else min(mask.values()))
    return [Pair(photos[stem], masks[stem]) for stem in sorted(stems)], unpaired


def _index_subdirectory(
    root: epath.Path, subdirectory: str, names: Iterable[str]
) -> dict[str, str]:
    """Returns `index_by_stem` of a subdirectory's files, with values relative to `root`."""
    names_by_stem = index_by_stem(root / subdirectory, names)
    return {stem: f"{subdirectory}/{name}" for stem, name in names_by_stem.items()}


def _index_by_basename[Files](files_by_stem: dict[str, Files]) -> dict[str, Files]:
    """Drops the directories from the keys, unless that would make two keys equal."""
    flattened = {os.path.basename(stem): files for stem, files in files_by_stem.items()}
    return flattened if len(flattened) == len(files_by_stem) else files_by_stem


def _group_class_files(names: Iterable[str]) -> dict[str, dict[int, str]]:
    """Returns CelebAMask-HQ files such as 0/00012_l_eye.png, by face and then by class id."""
    masks: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for name in names:
        if parsed := _parse_class_filename(name):
            stem, class_id = parsed
            masks[stem][class_id] = name
    return masks


def _parse_class_filename(name: str) -> tuple[str, int] | None:
    """Returns (the face's normalized stem, class id), or None if `name` has no known class."""
    face_id, _, class_name = os.path.splitext(os.path.basename(name))[0].partition("_")
    return (_normalize_stem(face_id), CLASS_IDS[class_name]) if class_name in CLASS_IDS else None


def _is_metadata_file(name: str) -> bool:
    """Returns True for files such as .DS_Store and ._0.jpg, but not for a hidden image."""
    basename = os.path.basename(name).lower()
    is_hidden_non_image = basename.startswith(".") and not basename.endswith(_IMAGE_SUFFIXES)
    return is_hidden_non_image or basename.startswith("._") or basename in _SYSTEM_FILENAMES


def _report_skipped_files(names: Sequence[str], description: str) -> None:
    if names:
        lines = [f"Skipped {len(names):,} {description}:", *names]
        print_message("\n  ".join(lines), to_stderr=True)


def _normalize_stem(name: str) -> str:
    """Returns a path in Unicode NFC, without extension or zero padding: 007.JPG becomes 7."""
    directory, stem = os.path.split(unicodedata.normalize("NFC", os.path.splitext(name)[0]))
    return os.path.join(directory, str(int(stem)) if stem.isdecimal() else stem)


def _detect_layout(directory: epath.Path) -> Layout | None:
    """Returns the first layout whose photos are in `directory`, preferring one with masks."""
    with_photos = [layout for layout in _LAYOUTS if (directory / layout.photos).is_dir()]
    with_masks = [layout for layout in with_photos if (directory / layout.masks).is_dir()]
    return next(iter(with_masks or with_photos), None)


def _list_entries(directory: epath.Path) -> dict[str, Any]:
    """Returns fsspec's metadata by entry name. One listing avoids a remote request per file."""
    filesystem, path = fsspec.url_to_fs(os.fspath(directory))
    entries = filesystem.ls(path, detail=True)
    return {os.path.basename(entry["name"].rstrip("/")): entry for entry in entries}


def _list_subdirectories(directory: epath.Path) -> list[epath.Path]:
    """Returns the subdirectories that are not hidden, following symbolic links."""
    candidates = [
        directory / name
        for name, entry in sorted(_list_entries(directory).items())
        if (entry["type"] != "file" or entry.get("islink")) and not name.startswith((".", "__"))
    ]
    return [path for path in candidates if path.is_dir()]
