"""`--fit`: a limit on the memory that a file takes when it runs."""

from bisect import bisect
from dataclasses import dataclass, replace
from typing import Self

from ggufsmith import arch
from ggufsmith.container import Tensor, TensorType, Weights
from ggufsmith.container.types import Q8_0
from ggufsmith.convert.output import Output, SizeLimit
from ggufsmith.errors import Error, warn
from ggufsmith.evaluate.footprint import USUAL_CONTEXT, Footprint, footprint, loaded_bytes
from ggufsmith.quantities import byte_count, checked, human_bytes, round_up
from ggufsmith.runtime.backends import cache_type_named

_CONTEXT_STEP = 256  # of the contexts that a refusal offers
_COARSE_BITS = 3.5  # a weight: below this, rounding to nearest loses much


@dataclass(frozen=True)
class MemoryLimit(SizeLimit):
    context: int  # 0 is the usual one, until `for_model`
    cache_type: TensorType

    @classmethod
    def of(cls, budget: str, context: int | None, cache_type: str | None) -> Self:
        context = 0 if context is None else checked("--context", context, int, 1, 1 << 31)
        return cls(byte_count(budget, "--fit"), context, cache_type_named(cache_type))

    def for_model(self, weights: Weights) -> Self:
        try:
            trained, embedder = arch.from_weights(weights).context, arch.embedder_of(weights)
        except Error as error:
            cause = f"--fit knows only the memory of what ggufsmith runs, and it {error.cause}"
            raise Error(cause, "give the file a --size instead", file=weights.source) from error
        trained = embedder.limit(trained) if embedder else trained
        if self.context > trained:
            warn(f"{weights.source}: --fit allows for the {trained:,} tokens it was trained on")
        return replace(self, context=min(self.context or USUAL_CONTEXT, trained))

    def footprint(self, output: Output) -> Footprint:
        types = {name: choice.type for name, choice in output.choices.items()}
        return footprint(output.weights, self.context, self.cache_type, types)

    def bytes_as(self, tensor: Tensor, type: TensorType) -> int:
        return loaded_bytes(tensor, type)

    def used_by(self, output: Output) -> int:
        return self.footprint(output).total

    def refusal(self, smallest: Output) -> Error:
        needs = self.footprint(smallest)
        cause = (
            f"nothing fits in {human_bytes(self.most_bytes)}: with {self.context:,} tokens its "
            f"smallest file needs {human_bytes(needs.total)}, with weights of "
            f"{human_bytes(needs.weights)} and a KV cache of {human_bytes(needs.cache)}"
        )
        ways = [f"--fit {_at_least(needs.total)}"]
        if context := self._longest_context(smallest):
            ways.append(f"--context {context}")
        if (longer := replace(self, cache_type=Q8_0)._longest_context(smallest)) > context:
            ways.append("--cache-type q8_0" + f" --context {longer}" * (longer < self.context))
        way_out = f"it would fit with {', or with '.join(ways)}{smallest.or_calibrate}"
        return Error(cause, way_out, file=smallest.weights.source)

    def review(self, output: Output) -> None:
        if output.bits_per_weight < _COARSE_BITS and output.or_calibrate:
            warn(
                f"{output.weights.source}: {output.mix.name} leaves {output.bits_per_weight:.2f} "
                "bits a weight, which loses much; --calibrate or a shorter --context would help"
            )

    def _longest_context(self, output: Output) -> int:
        """Up to the one that was asked for; 0 if none fits."""
        contexts = range(0, self.context + _CONTEXT_STEP, _CONTEXT_STEP)[1:]

        def needed(context: int) -> int:
            return replace(self, context=min(context, self.context)).used_by(output)

        return min(self.context, _CONTEXT_STEP * bisect(contexts, self.most_bytes, key=needed))


def _at_least(count: int) -> str:
    """Three digits, rounded up, as `--fit` takes them."""
    return human_bytes(round_up(count, 10 ** max(0, len(str(count)) - 3))).replace(" ", "")
