"""Which metrics an evaluation computes: those that are named, or else the task's defaults."""

from collections.abc import Sequence
from dataclasses import replace

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.formulas.names import ONLY_MULTILABEL, Formula, as_list, by_name, default_names, formula
from rowcall.metrics.options import Metric, Options, RowLoss
from rowcall.metrics.task.reader import OutputReader
from rowcall.metrics.task.task import CLASSES, RANKS, VALUES, Task, candidates, may_be_multilabel, width_of
from rowcall.tensors import TensorSpec

_OF_JOINED_LABELS = ("accuracy", "confusion")


class Selection:
    """`also` are names to add to either, as a requirement needs them."""

    def __init__(
        self,
        outputs: Sequence[TensorSpec],
        classes: Sequence[object] | None,
        options: Options,
        also: Sequence[str],
    ) -> None:
        names = {*also, *(metric for metric in as_list(options.metrics) if isinstance(metric, str))}
        if options.task == "auto" and _is_multilabel(candidates(outputs, options.output), classes, names):
            options = replace(options, task="multilabel")
        self.options, self._named = options, by_name(options)
        #: The metrics that the user asked for, in either way.
        self.asked = self._named | {n: formula(n, options, "require") for n in also if n not in self._named}
        self.own = {name: m for name, m in self.asked.items() if not isinstance(m, Formula)}
        self._formulas = {name: m for name, m in self.asked.items() if isinstance(m, Formula)}
        #: What the task must allow, or None if it is chosen from the model and the labels.
        self.kinds = {m.kind for m in self._formulas.values()} if self._named else None
        if options.query is not None and RANKS not in (self.kinds or ()):
            raise InvalidInput(
                Option("query"), " needs one of ndcg@K, mrr@K and recall@K among ", Option("metrics")
            )

    @property
    def identity(self) -> tuple[object, ...]:
        """What two evaluations must share to be merged."""
        return list(self.asked), self.options.weight is None, self.options.query is None

    def of(self, reader: OutputReader) -> dict[str, Formula | Metric | RowLoss]:
        """The metrics to report, under the reader's first interpretation."""
        if self._named:
            return self.asked
        possible = {n: m for n, m in self._formulas.items() if reader.interpretations_for(m.kind)}
        return {**self._defaults(reader, reader.interpretations[0]), **possible}

    def formulas(self, reader: OutputReader) -> list[Formula]:
        """Those to accumulate, under any interpretation that is still possible."""
        open_to = () if self._named else reader.interpretations
        return [*self._formulas.values(), *(m for i in open_to for m in self._defaults(reader, i).values())]

    def _defaults(self, reader: OutputReader, interpretation: str) -> dict[str, Formula]:
        assert reader.task is not None
        return {name: formula(name, self.options) for name in default_names(reader.task, interpretation)}

    def check(self, task: Task, label_known: bool) -> None:
        """Until a label is known, the task that defaults follow from is a guess."""
        for name, metric in self._formulas.items() if self._named or label_known else ():
            if not {CLASSES: task.classifies, VALUES: task.regresses, RANKS: task.ranks}[metric.kind]:
                judged = "classifier" if task.classifies else "regressor"
                problem = f": {name} is not a metric of a {judged}, as which the model is judged; see "
                raise InvalidInput(Option("require"), problem, Option("task"))
            if task.joins_labels and name not in _OF_JOINED_LABELS:
                raise InvalidInput(
                    Option("metrics"),
                    f": expected accuracy or confusion for several labels a row, got {name!r}; see ",
                    Option("task", "multilabel"),
                )
            if metric.needs_scores:
                task.require_scores(f"the metric {name!r}")
            if name == "thresholds" and task.positive is None:
                raise InvalidInput("the metric 'thresholds' needs two classes, or ", Option("positive"))


def _is_multilabel(specs: Sequence[TensorSpec], classes: Sequence[object] | None, names: set[str]) -> bool:
    """Whether a metric makes sense only so, or is asked of a model that gives a row of labels."""
    wide = any(may_be_multilabel(spec) and not spec.is_string for spec in specs)
    gives_labels = wide and len(specs) > 1 and 1 not in map(width_of, specs)
    by_class = any(
        name.startswith(("f1", "precision", "recall", "roc_auc", "average", "log", "brier")) for name in names
    )
    return bool(names & ONLY_MULTILABEL) or (gives_labels and by_class and classes is None)
