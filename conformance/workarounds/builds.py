"""Finds the nearest other build of the runtime on which the failing cases pass."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from conformance.targets.web import npm

_NATIVE, _JSEP, _PLUGIN = "ort-web", "ort-web-jsep", "ort-webgpu"
_FIRST_NATIVE_VERSION = "1.23.0-dev"  # before it, both families name the JSEP bundle
_OLDER_RELEASE_COUNT = 2


def _parse_version(version: str) -> tuple[tuple[int, ...], bool]:
    """A development version precedes its release."""
    number, _, prerelease = version.partition("-")
    return tuple(map(int, number.split("."))), not prerelease


@cache
def list_releases() -> list[str]:
    return sorted((each for each in npm.list_versions(npm.ORT_WEB) if "-" not in each), key=_parse_version)


def find_passing_builds(
    family: str, version: str, releases: Callable[[], Sequence[str]], is_passing: Callable[[str], bool]
) -> Iterator[str]:
    """Yields target names, nearest first: the other bundle, the first fixed release, the newest, an older one.

    `is_passing` takes a target name. The search assumes that a bug stays fixed.
    """
    if family == _PLUGIN or not npm.VERSION_PATTERN.fullmatch(version):  # the plugin, or a local build
        yield from filter(is_passing, [_PLUGIN] if family == _PLUGIN and version else [])
        return
    other_family = _NATIVE if family == _JSEP else _JSEP
    has_both_bundles = _parse_version(version) >= _parse_version(_FIRST_NATIVE_VERSION)
    if has_both_bundles and is_passing(name := f"{other_family}@{version}"):
        yield name
    newer = [each for each in releases() if _parse_version(each) > _parse_version(version)]
    if newer and is_passing(f"{family}@{newer[-1]}"):
        index = bisect_left(newer, True, hi=len(newer) - 1, key=lambda each: is_passing(f"{family}@{each}"))
        yield from (f"{family}@{each}" for each in dict.fromkeys((newer[index], newer[-1])))
    if newer and is_passing(name := f"{other_family}@{newer[-1]}"):
        yield name
    older = [each for each in releases() if _parse_version(each) < _parse_version(version)]
    yield from filter(is_passing, (f"{family}@{each}" for each in older[::-1][:_OLDER_RELEASE_COUNT]))
