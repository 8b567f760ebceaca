"""Controlled jobs with several processes in each worker."""

from support.controls import Training, result_of, steps_of, wait_at


class Ranks(Training):
    """Takes a place, such as "0.1", wherever Training takes a trainer's worker."""

    def __init__(self, directory, workers, processes, arguments, undisturbed):
        super().__init__(directory, workers, arguments, undisturbed)
        self.processes = processes
        self.places = self.places_in(*range(workers))

    def places_in(self, *workers):
        return [f"{worker}.{local}" for worker in workers for local in range(self.processes)]

    def start(self, **flags):
        return super().start(processes=self.processes, **flags)

    def start_held_at(self, point, **flags):
        gates = [self.gate(place, point) for place in self.places]
        self.start(**flags)
        wait_at(gates)
        return self.job

    def result(self):
        self.tell("0.0", "stop")
        self.release()
        self.job.finish()
        return result_of(self.job, len(self.places))

    def finish(self, restarted=()):
        assert self.result() == self._undisturbed(steps_of(self.job))
        again = [place for place in self.places if len(self.trainers(place)) > 1]
        assert again == list(restarted)
