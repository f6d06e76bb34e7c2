"""Fills the docs' generated parts from the results. A part lies between `<!-- figures: NAME -->` and `<!-- end -->`."""

from __future__ import annotations

import collections
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.chart import bar_chart
from benchmarks.floor import floor_ms
from benchmarks.results_file import RESULTS
from benchmarks.suites import AGAIN, COMPILED, EAGER, FP16_COMPILED, OURS, UNCHECKED
from benchmarks.targets import Row, best, rows

ROOT = RESULTS.parent.parent
PEAK_FLOPS = 790e12  # dense fp16 matmuls, as measured on an H200
_VENDOR = re.compile("nvjet|xmma|cutlass|cudnn|cublas|flash|conv|gemm|gemv")
_HEADLINES = re.compile(
    r"Six GPU cases against (eager|(fp16 )?`torch.compile`)$|Time to tune|Generation|A diffusion|Three CPU"
    r"|Fresh text, on a CPU|48 blocks|`aitune serve`|.*denoising step|.*: tuning$|Qwen3 8 B: reading"
)
_PASSES = ["Eager, s", "First pass, s", "Second, s", "Loaded: first, s", "Second, s"]

Results = dict[str, Any]


def _table(head: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    cells = [head, ["---"] * len(head), *lines]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in cells)


def _host(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return f"{results['device']}, {results['cores']} cores; {versions}; {results['date']}."


def _stored() -> Results:
    return {path.stem: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}


def targets() -> str:
    """The stored figures beside the project's own goals, which the manual leaves out."""

    def line(row: Row) -> list[str]:
        sign = "≤" if row.at_most else "≥"
        aim = f"{row.aim:g}{row.unit}" if row.aim else ""
        return [row.what, row.figure, f"{sign} {row.must:g}{row.unit}", aim, row.verdict]

    return _table(["Target", "Measured", "Must reach", "Aim", ""], map(line, rows(_stored())))


def _summary(found: list[Row]) -> str:
    measured = [row for row in found if row.measured is not None]
    gains = [(row.what, row.figure) for row in measured if not row.at_most]
    costs = [(row.what, row.figure) for row in measured if row.at_most]
    return f"{_table(['Speed', 'Higher is better'], gains)}\n\n{_table(['Cost', 'Lower is better'], costs)}"


def _short(candidate: str) -> str:
    return re.sub(r"^Torch|Backend|=True", "", candidate)


def _error(result: dict[str, Any]) -> str:
    return f"{result['error']:.0e}" if result["error"] else "0"


def _contestants(results: Results) -> str:
    lines, winners = [], collections.defaultdict(list)
    for title, case in results["cases"].items():
        for index, (name, result) in enumerate(item for item in case.items() if item[0] not in (AGAIN, UNCHECKED)):
            if "failed" in result:
                lines.append(["" if index else title, name, "did not finish", "", "", "", ""])
                continue
            ms, ours = result["ms"], case.get(OURS, {}).get("ms")
            peak = result["held_mb"] + result.get("call_mb", 0) if "held_mb" in result else None
            figures = [f"{ms:.3g}" if ms < 1000 else f"{ms:.0f}", f"{ms / ours:.2f}×" if ours else ""]
            figures += [_error(result), f"{result['build_s']:.0f}"]
            lines.append(["" if index else title, name, *figures, f"{peak:.0f}" if peak else ""])
            chosen = [c for found in result.get("winners", {}).values() for c in found]
            for winner in dict.fromkeys([result["winner"]] if "winner" in result else chosen):
                winners[_short(winner)].append(title if name == OURS else f"{title} ({name})")
    head = ["Case", "Contestant", "ms", "Against AITune", "Error", "Build, s", "Peak MB"]
    chosen_for = [(f"`{winner}`", "; ".join(titles)) for winner, titles in winners.items()]
    return "\n\n".join([_host(results), _table(head, lines), _table(["Winner", "In"], chosen_for)])


def _floors(suites: list[Results]) -> str:
    lines = [
        [title, f"{case[OURS]['ms']:.0f}", f"{floor:.0f}", f"{floor / case[OURS]['ms']:.0%}"]
        for results in suites
        for title, case in results["cases"].items()
        if (floor := floor_ms(results, case.get(OURS, {})))
    ]
    return _table(["Case", "AITune, ms", "Floor, ms", "Floor reached"], lines)


def _large(results: Results) -> str:
    def line(title: str, case: dict[str, Any], name: str) -> list[str]:
        result = case[name]
        if "failed" in result:
            return [title, name, "did not finish", "", "", "", "", ""]
        step = f"{result['step_ms']:.1f}" if "step_ms" in result else ""
        seconds = result.get("first_answer_s", result["build_s"])
        memory = [f"{result[key] / 1e3:.1f}" for key in ("peak_mb", "held_mb")]
        return [title, name, f"{result['ms']:.0f}", step, _error(result), f"{seconds:.0f}", *memory]

    lines = [line(title, case, name) for title, case in results["cases"].items() for name in case]
    head = ["Model", "Contestant", "Call, ms", "Step, ms", "Error", "Ready after, s", "Peak GB", "Held GB"]
    return f"{_host(results)}\n\n{_table(head, lines)}"


def _quality(results: Results) -> str:
    def line(title: str, case: dict[str, Any], name: str) -> list[str]:
        result, ours = case[name], case[OURS].get("ms")
        if "failed" in result:
            return [title, name, "did not finish", "", "", ""]
        shown = f"{name}: `{_short(result['winner'])}`" if name == OURS else name
        ratio = f"{result['ms'] / ours:.2f}×" if ours else ""
        agreement = f"{result['agreement']:.1%} of {result['unseen']}"
        return [title, shown, f"{result['ms']:.0f}", ratio, agreement, f"{result['build_s']:.0f}"]

    lines = [line(title, case, name) for title, case in results["cases"].items() for name in case]
    head = ["Case", "Contestant", "ms", "Against AITune", "Agreement on unseen samples", "Build, s"]
    return f"{_host(results)}\n\n{_table(head, lines)}"


def _step_reuse(results: Results) -> str:
    (case,) = results["cases"].values()

    def line(name: str, result: dict[str, Any]) -> list[str]:
        psnr = [f"{figure(result['psnr']):.1f}" if "psnr" in result else "" for figure in (statistics.fmean, min)]
        shown = f"{name}: {_short(result['quality']['candidate'])}" if name == OURS else name
        return [shown, f"{result['ms']:.0f}", f"{result['ms'] / case[OURS]['ms']:.2f}×", *psnr]

    head = ["Contestant", "ms", "Against AITune", "Mean PSNR, dB", "Worst"]
    return f"{_host(results)}\n\n{_table(head, map(line, case, case.values()))}"


def _prompt_lookup(results: Results) -> str:
    lines = [
        [title, name, f"{result['ms']:.0f}", f"{result['ms'] / case[OURS]['ms']:.2f}×", f"{result['same_text']:.0%}"]
        for title, case in results["cases"].items()
        for name, result in case.items()
    ]
    head = ["Case", "Contestant", "ms", "Against AITune", "Answers that are eager's"]
    return f"{_host(results)}\n\n{_table(head, lines)}"


def _same_text(results: Results) -> str:
    def line(model: str, case: dict[str, Any], way: str) -> list[str]:
        found = case["ways"][way]
        same = f"{found['same']} of {found['answers']}"
        calls = f"{found['tuned']} of {found['tuned'] + found['fallback']}"
        return [model, f"{case['tuning_s']:.0f}", way, same, calls, f"{case['eager_s'] / found['seconds']:.2f}×"]

    lines = [line(model, case, way) for model, case in results["cases"].items() for way in case["ways"]]
    head = ["Model", "Tuning, s", "Called", "Answers that are eager's", "Calls on tuned code", "Against eager in turn"]
    return f"{_host(results)}\n\n{_table(head, lines)}"


def _profile(results: Results) -> str:
    lines = []
    for title, case in results["cases"].items():
        kernels, floor = case[OURS]["kernels"], 1e3 * case[EAGER]["flops"] / PEAK_FLOPS
        total = sum(kernels.values())
        generated = sum(time for name, time in kernels.items() if name.startswith("triton"))
        vendor = sum(time for name, time in kernels.items() if _VENDOR.search(name) and not name.startswith("triton"))
        shares = [f"{part / total:.0%}" for part in (vendor, generated, total - vendor - generated)]
        lines.append([title, f"{total / 1e3:.2f}", *shares, f"{floor:.2f}", f"{floor / case[OURS]['ms']:.0%}"])
    return _table(["Case", "Kernels, ms", "Vendor's", "Generated", "Copies", "Floor, ms", "Floor reached"], lines)


def _sweep(results: Results) -> str:
    cases = results["cases"]
    counts = collections.Counter(case["outcome"] for case in cases.values())
    totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("tuned", "eager", "wrong", "crashed"))

    def line(name: str, case: dict[str, Any]) -> list[str]:
        correct = ", ".join(dict.fromkeys(re.split(r"[( ]", _short(c))[0] for c in case.get("correct", ())))
        fallbacks = case.get("fallbacks", {})
        calls = f"{case.get('tuned_calls', 0)} of {case.get('tuned_calls', 0) + sum(fallbacks.values())}"
        return [name, case["kind"], case["outcome"], correct, calls, case["reason"] or "; ".join(fallbacks)]

    head = ["Architecture", "Kind", "Outcome", "Correct candidates", "Calls on tuned code", "Why not the rest"]
    table = _table(head, map(line, cases, cases.values()))
    return f"{_host(results)}\n\n**{len(cases)} architectures: {totals}.**\n\n{table}"


def _soaks(soaks: list[Results]) -> str:
    def line(results: Results) -> list[Any]:
        (case,) = results["cases"].values()
        memory = [f"{case[name][0]:.0f} → {case[name][-1]:.0f}" for name in ("host_mb", "device_mb")]
        return [results["device"], case["tuned"] + case["fallback"], case["tuned"], case["wrong"], *memory]

    return _table(["Device", "Calls", "On tuned code", "Wrong", "Process MB", "GPU MB"], map(line, soaks))


def _traffic(results: Results) -> str:
    def claim(found: dict[str, Any] | None) -> str:
        if not found:
            return ""
        return f"{found['reported']:.2f}×{'' if found['reliable'] else ' (unreliable)'}, {found['measured']:.2f}×"

    def line(title: str, case: dict[str, Any]) -> list[Any]:
        passes = [case["eager_s"], *(run[name] for run in (case, case["loaded"]) for name in ("first_s", "second_s"))]
        claims = [claim(case["idle"]), claim(case.get("busy"))]
        return [title, *(f"{seconds:.1f}" for seconds in passes), case["stats"]["checked"], *claims]

    head = ["Use", *_PASSES, "Calls checked", "Idle: reported, measured", "Busy: reported, measured"]
    return f"{_host(results)}\n\n{_table(head, map(line, results['cases'], results['cases'].values()))}"


def _traffic_gpu(results: Results) -> str:
    (case,) = results["cases"].values()
    passes = [case["eager_s"], *(run[name] for run in (case, case["loaded"]) for name in ("first_s", "second_s"))]
    fresh = _table(_PASSES, [[f"{seconds:.2f}" for seconds in passes]])
    ways = {"in_turn_s": "In turn", "threads_s": "16 threads", "batched_s": "Through `ait.batched`"}
    ways |= {"no_model_s": "The same with no model"} if "no_model_s" in case["all_cores"] else {}
    lines = [
        [title, *(f"{1e3 * case[cores][way]:.0f}" for way in ways)]
        for title, cores in (("All cores", "all_cores"), ("One core", "one_core"))
    ]
    threads = _table(["Process runs on", *(f"{title}, ms" for title in ways.values())], lines)
    return "\n\n".join([_host(results), fresh, threads])


def _recipes(results: Results) -> str:
    def line(model: str, case: dict[str, Any], use: str) -> list[Any]:
        call = case["calls"][use]
        winners = ", ".join(dict.fromkeys(re.split(r"[( ]", _short(winner))[0] for winner in case["winners"]))
        counts = f"{call['tuned']} of {call['tuned'] + call['fallback']}"
        return [model, use, f"{case['tuning_s']:.0f}", winners, counts, f"{call['eager_s'] / call['tuned_s']:.2f}×"]

    lines = [line(model, case, use) for model, case in results["cases"].items() for use in case["calls"]]
    head = ["Model", "Use", "Tuning, s", "Winner", "Calls on tuned code", "Against eager"]
    return f"{_host(results)}\n\n{_table(head, lines)}"


def _guards(results: Results) -> str:
    def line(title: str, case: dict[str, Any]) -> list[str]:
        both, witness, neither = (
            case[UNCHECKED]["checks"][name] for name in ("defaults", "no guard", "no guard, no witness")
        )
        return [title, f"{both:.3f}", f"{both / witness - 1:.1%}", f"{both / neither - 1:.1%}"]

    head = ["Case", "At the defaults, ms", "Over no `guard_non_finite`", "Over no waiting at all"]
    return _table(head, map(line, results["cases"], results["cases"].values()))


def _serving(runs: list[Results]) -> str:
    lines = [
        [results["device"], model, server, found["requests_per_s"], found["median_ms"], found["p99_ms"]]
        for results in runs
        for model, case in results["cases"].items()
        for server, found in case.items()
    ]
    return _table(["Device", "Model", "Server", "Requests a second", "Median, ms", "99th percentile, ms"], lines)


def _serving_soak(results: Results) -> str:
    (case,) = results["cases"].values()
    left, memory = case["left"] + case["left mid-upload"], case["host_mb"]
    line = [case["good"], case["malformed"], left, case["wrong"], f"{memory[1]:.0f} → {memory[-1]:.0f}"]
    return _table(["Good requests", "Malformed", "Disconnected", "Wrong answers", "Server MB"], [line])


def _chart(results: Results) -> str:
    groups = {
        title: [case[EAGER]["ms"] / best(case, names) for names in (COMPILED, FP16_COMPILED, [OURS])]
        for title, case in results["cases"].items()
    }
    series = ["torch.compile", "fp16 by hand, then torch.compile", "AITune"]
    return bar_chart(f"Speed-up over eager on an {results['device']}", series, groups)


def render() -> None:
    results = _stored()
    found = rows(results)
    headlines = [(row.what, row.figure) for row in found if _HEADLINES.match(row.what)]
    parts = {"summary": _summary(found), "headlines": _table(["Case and peer", "Figure"], headlines)}
    compared = ("gpu", "families", "generation", "speech", "quantized", "workloads", "cpu", "blocks")
    parts |= {name: _contestants(results[name]) for name in compared if name in results}
    parts["soak"] = _soaks([soak for name, soak in results.items() if name.startswith("soak")])
    parts["serving"] = _serving([results[name] for name in ("serving_cpu", "serving_cuda") if name in results])
    parts["floors"] = _floors([results[name] for name in ("generation", "speech") if name in results])
    own_tables = {"sweep": _sweep, "traffic_cpu": _traffic, "serving_soak_cpu": _serving_soak}
    own_tables |= {"traffic_gpu": _traffic_gpu, "recipes": _recipes, "quality": _quality}
    own_tables |= {"step_reuse": _step_reuse, "prompt_lookup": _prompt_lookup, "same_text": _same_text}
    own_tables |= {"large": _large, "trained_dit": _step_reuse}
    parts |= {name: table(results[name]) for name, table in own_tables.items() if name in results}
    if "gpu" in results:
        parts |= {"profile": _profile(results["gpu"]), "guards": _guards(results["gpu"])}
        (ROOT / "docs/images/speed.svg").write_text(_chart(results["gpu"]), encoding="utf-8")
    marked = re.compile(r"(<!-- figures: (\w+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        text = page.read_text(encoding="utf-8")
        filled = marked.sub(lambda m: m[1] + (f"\n{parts[m[2]]}\n\n" if m[2] in parts else m[3]) + m[4], text)
        if filled != text:
            page.write_text(filled, encoding="utf-8")
