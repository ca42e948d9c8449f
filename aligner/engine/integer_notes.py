"""What a report says about integer layers as a whole."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from aligner.engine.check import SCALE_FOUND
from aligner.result import Layer, Note

_RANKED = 3
_DROWNED = 10  # dB


def integer_notes(layers: Sequence[Layer], rounding: Mapping[str, str]) -> Iterator[Note]:
    quantised = [layer for layer in layers if layer.steps is not None and layer.status in ("ok", "inherited")]
    kinds: dict[str, list[str]] = defaultdict(list)
    for kind, rule in rounding.items():
        if rule != "any":
            kinds[rule].append(kind)
    if quantised and any(layer.replayed for layer in quantised):
        exact = sum(layer.detail.startswith("bit-exact") for layer in quantised)
        rules = "; ".join(f"{', '.join(names)}: {rule}" for rule, names in kinds.items())
        rest = f", and {len(quantised) - exact} within rounding" if exact < len(quantised) else ""
        yield Note(
            f"Of the integer layers, {exact} are bit-exact{rest}." + f" Rounding: {rules}." * bool(rules),
            "quant.rule",
        )
    steps = max((layer.steps or 0 for layer in quantised if layer.status == "ok"), default=0)
    if steps and all(layer.status != "fault" for layer in layers):
        yield Note(
            f"The port differs from the reference by up to {steps} step{'s' * (steps > 1)}, "
            "and is still right: the two "
            "round some values the other way, and each layer passes that on. --exact demands equality.",
            "quant.drift",
        )
    if fitted := sum(SCALE_FOUND in layer.matched for layer in layers):
        yield Note(
            f"The scales of {fitted} layers were fitted, so a wrong shift could pass for another scale. "
            "Give them in the taps, or under [scales] in the project file.",
            "quant.scales",
        )
    noisy = sorted((layer for layer in layers if layer.noise and layer.status != "fault"), key=_sqnr)
    if noisy and _sqnr(noisy[0]) < _DROWNED:
        yield Note(
            f"Quantising leaves little of {noisy[0].layer}, so this input checks little. "
            "Does it have the range that the scales were chosen for?",
            "input.hides",
            noisy[0].layer,
        )
    for rank, layer in enumerate(noisy[:_RANKED], 1):
        assert layer.noise
        yield Note(
            f"Quantisation noise, rank {rank}: {layer.layer}, {_sqnr(layer):.0f} dB; {layer.noise.reason}.",
            "quant.noise",
        )


def _sqnr(layer: Layer) -> float:
    return layer.noise.sqnr_db if layer.noise else float("inf")
