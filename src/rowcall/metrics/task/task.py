"""Which outputs are judged, and whether as classes or as values."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.options import Options
from rowcall.metrics.task.labels import NO_CLASS, Classes, Label, canonical, value_list
from rowcall.tensors import TensorSpec, listed
from rowcall.tensors.top_k import without_repeats

# How an output is interpreted. CLASSES also covers PROBABILITIES and LOGITS where both give the same result.
PROBABILITIES, LOGITS, CLASSES, VALUES = "probabilities", "logits", "classes", "values"
RANKS = "ranks"  # the kind of metric that orders the rows of a query

_TYPED_CLASSES = 20


def width_of(spec: TensorSpec) -> int:
    """How many values a row of the output holds, or 0 if only a real batch can tell."""
    return 0 if spec.shape is None else math.prod(n or 0 for n in spec.shape[1:])


def _is_flat(spec: TensorSpec) -> bool:
    return sum(n != 1 for n in (spec.shape or ())[1:]) <= 1


def may_be_multilabel(spec: TensorSpec) -> bool:
    return spec.dtype.kind != "f" and width_of(spec) > 1


def candidates(specs: Sequence[TensorSpec], output: str | None) -> list[TensorSpec]:
    chosen = [spec for spec in specs if output in (None, spec.name)]
    if not chosen:
        raise InvalidInput(
            Option("output"), f": expected one of {listed(s.name for s in specs)}, got {output!r}"
        )
    return without_repeats(chosen)


class Task:
    """The outputs to judge, and how. It follows from the signature and options, so every shard agrees.

    `asked` holds CLASSES, VALUES or RANKS for each named metric, or None for the defaults. `label_width`
    is the number of values in a row's label, 0 without labels. A task of none of those kinds looks at no
    output.
    """

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        model_classes: Sequence[object] | None,
        options: Options,
        asked: Collection[str] | None,
        label_width: int,
    ) -> None:
        self.options = options
        self.label_width = label_width
        self.label_output: str | None = None
        self.model_label_output: str | None = None  # Set even if a threshold replaces it.
        self.score_output: str | None = None
        self.score_type: type = float  # in which a probability is held against a threshold
        self.value_output = ""
        self.width = 0
        self.classes: Classes | None = None
        self.emitted: Classes | None = None  # The label output's own names for `classes`.
        self.positive: Label | None = None
        self.classifies = self.regresses = self.undecided = self.ranks = False
        #: A row has several labels, which count as one class: it is right if all of them are.
        self.joins_labels = False
        #: A row has any number of the classes, and each is judged by itself.
        self.multilabel = options.task == "multilabel"
        if asked is not None and not asked:
            return

        if not (specs := [spec for spec in candidates(specs, options.output) if not spec.is_json]):
            if not label_width:
                return
            raise InvalidInput(
                "no built-in metric judges JSON values: give your own with ", Option("metrics")
            )
        if model_classes is not None and all(spec.is_string for spec in specs):
            model_classes = list(dict.fromkeys(model_classes))  # a name is all that such a model tells
        known = None if model_classes is None else Classes(model_classes)
        if self.multilabel:
            self._find_labels(specs, known)
            return
        answers = [s for s in specs if s.dtype.kind != "f" and width_of(s) == 1]
        if known and not answers and any(isinstance(name, float) for name in known.names):
            # Trained on float labels, a classifier answers in floats. A lone output of two classes scores.
            answers = [s for s in specs if width_of(s) == 1 and (len(specs) > 1 or len(known) > 2)]
            answers = [s for s in answers if s.name == "label"] or answers
        scores = [s for s in specs if s not in answers and not s.is_string]
        if known and len(scores) > 1:
            scores = [s for s in scores if max(width_of(s), 2) == len(known)] or scores
        is_classifier = options.task != "regression" and (options.imply_classes or known is not None)
        if len(answers) > 1 or len(scores) > 1 or not (answers or scores):
            if not label_width and not is_classifier:
                return
            wide = [s for s in specs if may_be_multilabel(s) and width_of(s) == label_width]
            if len(wide) == 1 and options.task != "regression" and VALUES not in (asked or ()):
                self.label_output = self.value_output = wide[0].name
                self.width, self.classifies, self.joins_labels = label_width, True, True
                return
            raise InvalidInput(
                "expected one output of scores or values, one of labels, or one of each, but the model has "
                f"{'; '.join(map(str, specs))}. Choose one with ",
                Option("output", "NAME"),
            )
        judged = (scores or answers)[0]
        self.width = width_of(judged)

        if asked:
            self.classifies, self.regresses = CLASSES in asked, VALUES in asked
        elif options.task == "regression":
            self.regresses = True
        elif is_classifier:
            self.classifies = True
        elif answers:
            # Without labels, one integer and one float output may be a count and a price, not a class.
            self.classifies = label_width > 0 or not scores or self.width > 1
        elif not _is_flat(judged):
            self.regresses = label_width > 0
        elif label_width == self.width:
            self.classifies = self.regresses = self.undecided = True
        else:
            # One value against several labels is refused when the first batch is read.
            self.classifies, self.regresses = (
                self.width > 1 and label_width > 0,
                self.width == 1 < label_width,
            )

        self.value_output = judged.name
        if self.regresses and judged.is_string:
            raise InvalidInput(
                f"regression metrics need numbers, but the output is {judged}; see ", Option("output")
            )
        self.ranks = RANKS in (asked or ())
        if self.ranks and (self.width > 2 or judged.is_string):
            raise InvalidInput(
                Option("query"),
                f": expected a score for each row, or those of two classes, got the output {judged}; see ",
                Option("output"),
            )
        if self.ranks and options.positive is not None:
            raise InvalidInput(
                Option("query"), " ranks by the score of the second class: leave out ", Option("positive")
            )
        if self.classifies:
            if not _is_flat(judged):
                raise InvalidInput(
                    f"expected one score for each class, got the output {judged}; see ",
                    Option("output"),
                )
            self._find_classes(answers[0] if answers else None, scores[0] if scores else None, known)
            self._find_positive()

    def _find_labels(self, specs: Sequence[TensorSpec], known: Classes | None) -> None:
        """A multi-label model gives a score for each label, or a 0 or 1 for each, or both."""
        flat = [spec for spec in specs if _is_flat(spec) and width_of(spec) > 1 and not spec.is_string]
        flat = [spec for spec in flat if width_of(spec) == self.label_width] or flat
        # XGBoost gives its labels as floats.
        answers = [s for s in flat if s.dtype.kind != "f" or (s.name == "label" and len(flat) > 1)]
        scores = [s for s in flat if s not in answers]
        if answers and len(scores) > 1:  # each has the two classes of one label
            flat, scores = answers, []
        if len(answers) > 1 or len(scores) > 1 or len(set(map(width_of, flat))) != 1:
            raise InvalidInput(
                Option("task", "multilabel"),
                f": expected an output with a value for each label, got {'; '.join(map(str, specs))}; see ",
                Option("output"),
            )
        self.classifies, self.width, self.value_output = True, width_of(flat[0]), (scores or answers)[0].name
        self.label_output = self.model_label_output = answers[0].name if answers else None
        self.score_output = scores[0].name if scores else None
        given = self.options.class_names
        self.classes = Classes(given) if given else known or Classes(range(self.width))
        if known:
            self.classes.check_order(known)
        if len(self.classes) != self.width:
            raise InvalidInput(
                Option("classes"), f": expected {self.width} names, got {value_list(self.classes.names)}"
            )
        if self.options.positive is not None:
            raise InvalidInput(Option("positive"), " does not go with ", Option("task", "multilabel"))
        if self.options.threshold is not None:
            self.require_scores(Option("threshold"))
            self.label_output = None

    def _find_classes(
        self, answer: TensorSpec | None, score: TensorSpec | None, known: Classes | None
    ) -> None:
        given = self.options.class_names
        self.classes = known if given is None else Classes(given)
        # A long, published list may repeat a name. In one that was typed by hand, that is a slip.
        if given and len(set(given)) < len(given) <= _TYPED_CLASSES:
            raise InvalidInput(Option("classes"), f": expected each class once, got {value_list(given)}")
        self.label_output = self.model_label_output = answer.name if answer else None
        if self.classes and known:
            self.classes.check_order(known)
        gives_names = answer is not None and answer.is_string
        if score is not None and not (gives_names and self.classes is None):
            self.score_output = score.name
            self.score_type = np.promote_types(score.dtype, np.float32).type
            count = max(self.width, 2)
            if self.classes is None:
                self.classes = Classes(range(count))
            if len(self.classes) != count:
                raise InvalidInput(
                    f"the output {score} scores {count} classes, but {len(self.classes)} are named "
                    f"({value_list(self.classes.names)}); see ",
                    Option("classes"),
                    " and ",
                    Option("output"),
                )
        if self.classes is None:
            return
        if len(self.classes) < 2:
            raise InvalidInput(Option("classes"), f": expected two or more, got {listed(self.classes.names)}")
        self.emitted = known or (self.classes if gives_names else Classes(range(len(self.classes))))
        if known is None and not gives_names and list(map(canonical, self.classes.names)) == [-1, 1]:
            self.emitted.alias(-1, 0)  # an outlier detector answers -1 or 1
        if gives_names and self.emitted.repeated and self.score_output:
            self.label_output = None  # only the scores tell which class of that name is meant
        if answer and len(self.emitted) != len(self.classes):
            raise InvalidInput(
                Option("classes"),
                f": expected a name for each of the model's classes {value_list(self.emitted.names)}, "
                f"got {value_list(self.classes.names)}",
            )

    def _find_positive(self) -> None:
        wanted, classes = self.options.positive, self.classes
        if classes is None:
            self.positive = canonical(wanted)
        elif wanted is not None:
            if (code := classes.code(wanted)) == NO_CLASS:
                raise InvalidInput(
                    Option("positive"), f": expected one of {value_list(classes.names)}, got {wanted!r}"
                )
            self.positive = classes.names[code]
        elif len(classes) == 2:
            self.positive = classes.names[1]
        if self.options.threshold is not None:
            self.require_scores(Option("threshold"))
            if self.width > 2:
                raise InvalidInput(
                    Option("threshold"), f" needs a model of two classes, got one of {self.width}"
                )
            self.label_output = None

    def require_scores(self, what: str | Option) -> None:
        if self.score_output is not None:
            return
        if self.value_output != self.label_output:
            raise InvalidInput(
                what,
                f" needs the class of each column of the output {self.value_output!r}, which the model "
                "does not list: name them with ",
                Option("classes", "A,B,..."),
            )
        raise InvalidInput(what, f" needs scores, but the output {self.label_output!r} holds only labels")

    @property
    def curve_codes(self) -> list[int]:
        """The classes that are each ranked against the rest."""
        if self.classes is None or self.score_output is None:
            return []
        return list(range(len(self.classes))) if self.positive is None else [self.classes.code(self.positive)]

    def shared(self, measure: str, interpretation: str) -> str:
        """CLASSES if `measure` comes out the same for probabilities and for logits, else `interpretation`."""
        if interpretation == VALUES or measure == "queries":
            return interpretation
        by_cut = self.width == 1 or self.options.threshold is not None or self.multilabel
        by_order = measure in ("correct", "top", "gain", "pairs", "answer")
        return interpretation if self.score_output and (by_cut or not by_order) else CLASSES
