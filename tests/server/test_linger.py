import pytest

from rowcall.server.grpc.linger import LingerPolicy


class Machine:
    def __init__(self):
        self.now = self.worked = 0.0
        self.policy = LingerPolicy(lambda: self.now, lambda: self.worked)

    def calls(self, count, clients, *, apart, busy):
        for number in range(count):
            self.now += apart
            self.worked += apart * busy
            linger = self.policy.linger(f"client {number % clients}")
        return linger


@pytest.mark.parametrize(("apart", "linger"), [(0.0001, 0.0018), (0.001, 0.018), (0.01, 0.02)])
def test_a_crowd_waits_in_proportion_to_the_machines_speed(apart, linger):
    assert Machine().calls(100, 64, apart=apart, busy=0.9) == pytest.approx(linger)


@pytest.mark.parametrize(("clients", "busy"), [(1, 1.0), (8, 1.0), (64, 0.3)])
def test_few_clients_or_an_idle_loop_mean_no_wait(clients, busy):
    assert Machine().calls(100, clients, apart=0.0002, busy=busy) == 0


def test_the_first_call_after_a_crowd_has_gone_does_not_wait():
    machine = Machine()
    assert machine.calls(100, 64, apart=0.0005, busy=1) > 0
    assert machine.calls(1, 1, apart=1, busy=0) == 0
