"""The browser targets: a build of onnxruntime-web in Chromium, in Firefox or in a browser that the user opens."""

from dataclasses import replace

from conformance.core.errors import UserError
from conformance.targets import split_name
from conformance.targets.environment import require_extra
from conformance.targets.protocol import BROWSERS, Target, TargetSpec

MOST_EXAMPLES = 200


def prepare(spec: TargetSpec) -> TargetSpec:
    require_extra("web", "playwright", "websockets")
    from conformance.targets.ort_options import parse_options
    from conformance.targets.web import browser, builds, relay, transformers_js

    if spec.browser not in (None, *BROWSERS):
        raise UserError(f"unknown browser {spec.browser!r}; choose from {', '.join(BROWSERS)}")
    prepared = {} if spec.browser == "none" else browser.prepare_browser(spec.browser, spec.adapter)
    family, version = split_name(spec.name)
    if family == transformers_js.FAMILY:
        release = transformers_js.resolve_release(version)
        spec = replace(spec, name=release.target_name, options={**transformers_js.OPTIONS, **spec.options})
        prepared["library"] = f"{family} {release.version}"
    build = builds.find_build(spec.name)
    build.check_options(parse_options(spec.options))
    if spec.browser == "none":
        prepared["relay_url"] = relay.wait_for_browser(spec.port or 0, build.bundle.parent)
        spec = replace(spec, max_jobs=1)  # the frames of a tab share one thread
    return replace(spec, name=build.target_name, prepared=prepared)


def open_target(spec: TargetSpec) -> Target:
    from conformance.targets.web.target import WebTarget

    return WebTarget(spec if spec.prepared else prepare(spec))
