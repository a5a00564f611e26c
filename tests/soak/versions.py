"""The versions of the served model, which of them may answer when, and what each must answer."""

import numpy as np
import onnxruntime

from tests import graphs

WIDTH, KINDS = 32, 256
COUNT, COUPLED = 5, 3


def model_bytes(number, flaw=0, ballast=256):
    """Every value is a small whole number, so answers are exact. Each row of `stamp` names the version.

    The ballast adds zero. It takes time, so that queues form, and memory, so that a leaked version shows.
    """
    table = ", ".join(str(kind * (number + 2) + flaw) for kind in range(KINDS))
    last = "top = ReduceMax(sum) y = Sub(sum, top)" if number == COUPLED else "y = Identity(sum)"
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, b)" for n in range(12))
    return graphs.parse(f"""
        g (float[N,{WIDTH}] x, int64[N] kind) => (float[N,{WIDTH}] y, int64[N] stamp)
        <float factor = {{{number + 2}}}, float[{KINDS},1] table = {{{table}}},
         int64 zero = {{0}}, int64 number = {{{number}}}, int64[1] across = {{1}},
         int64[2] first = {{{WIDTH}, {ballast}}}, int64[2] second = {{{ballast}, {ballast}}}> {{
            a = ConstantOfShape(first) b = ConstantOfShape(second)
            h0 = MatMul(x, a) {layers} nothing = ReduceSum(h12, across)
            scaled = Mul(x, factor) offset = Gather(table, kind) sum = Sum(scaled, offset, nothing) {last}
            zeros = Mul(kind, zero) stamp = Add(zeros, number)
        }}""").SerializeToString()


def broken_models():
    unknown = graphs.parse("g (float[N,2] x) => (float[N,2] y) { y = NoSuchOperator(x) }")
    return [b"", model_bytes(0)[:300], b"<html>not found</html>", unknown.SerializeToString()]


def some_rows(random, count):
    """Half are among a few that are always in use, and half are new, so the cache both hits and fills."""
    ids = np.where(
        random.random(count) < 0.5, random.integers(50, size=count), random.integers(1 << 40, size=count)
    )
    x = (ids[:, None] >> np.arange(WIDTH)) % 1000 - 500
    return {"x": x.astype(np.float32), "kind": ids % KINDS}


class Versions:
    """One thread swaps. `history[settled:]` are the versions that may answer a request which is sent now."""

    def __init__(self, path):
        self.path, self.history, self.settled = path, [0], 0
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._references = [
            onnxruntime.InferenceSession(model_bytes(n, ballast=1), options) for n in range(COUNT)
        ]
        self.write(model_bytes(0))

    def write(self, data):
        (draft := self.path.with_name(".draft")).write_bytes(data)
        draft.replace(self.path)

    def begin_swap(self, number):
        self.history.append(number)
        self.write(model_bytes(number))

    def end_swap(self):
        self.settled = len(self.history) - 1

    def check(self, allowed, inputs, outputs):
        """Returns the version that answered, which must be one of `allowed`."""
        stamps = set(outputs["stamp"].tolist())
        assert len(stamps) == 1, f"one answer mixes the versions {stamps}"
        number = stamps.pop()
        assert number in allowed, f"version {number} answered in the time of {allowed}"
        for name, right in zip(("y", "stamp"), self._references[number].run(None, inputs), strict=True):
            np.testing.assert_array_equal(
                outputs[name], right, f"a wrong answer by version {number}", strict=True
            )
        return number
