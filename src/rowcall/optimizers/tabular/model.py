"""A tabular model in two forms, with the running audit of the faster one."""

from dataclasses import replace
from time import perf_counter

from rowcall.models.model import Model
from rowcall.models.wrappers import Adapter
from rowcall.optimizers.tabular.checks import Mismatches, compare
from rowcall.optimizers.tabular.conversion import Conversion
from rowcall.optimizers.tabular.router import GRAPH, LIBRARY, Router
from rowcall.optimizers.tabular.signals import Mismatch
from rowcall.tensors import Tensors, loose_row_count, take_rows

_AUDIT_SHARE = 0.01  # of the time that the faster form runs
_AUDITED_ROWS = 16
_MAX_STALL = 0.05  # seconds that the library may take for a row of a batch that runs on the event loop


class OptimizedModel(Adapter):
    """In all but speed it is the model that it wraps."""

    wrapped: Model

    def __init__(self, original: Model, conversion: Conversion, router: Router) -> None:
        for name in Model.__annotations__:
            setattr(self, name, getattr(original, name))
        self.wrapped, self.conversion, self.router = original, conversion, router
        if conversion.whole and router.fixed[LIBRARY] < _MAX_STALL:
            self.traits = replace(self.traits, predictable_time=True)
        self._mismatches = Mismatches.of(self)
        self._until_audit = router.fixed[LIBRARY] / _AUDIT_SHARE  # seconds

    def run(self, inputs: Tensors) -> Tensors:
        rows = loose_row_count(inputs)  # either form refuses inputs of unequal lengths
        if self._mismatches.count or not 0 < rows <= self.conversion.max_rows:
            return self.wrapped.run(inputs)
        form, started = self.router.choose(rows), perf_counter()
        try:
            converted = self.conversion.run(inputs) if form == GRAPH else None
        except Exception:  # mostly `Deferred`. Any answer or error is then the library's
            converted = None
        outputs = converted or self.wrapped.run(inputs)
        self.router.record(form, rows, seconds := perf_counter() - started)
        if not converted:
            return outputs
        self._until_audit -= seconds
        if self._until_audit < 0 and not self._passes_audit(inputs, outputs, rows):
            return self.wrapped.run(inputs)
        if self.conversion.counts_unseen:
            self.conversion.count_unseen(inputs)
        return outputs

    def close(self) -> None:
        self.wrapped.close()

    def __repr__(self) -> str:
        return repr(self.wrapped)

    def _passes_audit(self, inputs: Tensors, outputs: Tensors, rows: int) -> bool:
        self._until_audit, started = 1.0, perf_counter()  # other threads go on meanwhile
        sample = slice(None, None, -(-rows // _AUDITED_ROWS))
        try:
            compare(take_rows(outputs, sample), self.conversion.library, take_rows(inputs, sample))
        except Mismatch as mismatch:
            self._mismatches.report(mismatch)
        self._until_audit = (perf_counter() - started) / _AUDIT_SHARE
        return not self._mismatches.count
