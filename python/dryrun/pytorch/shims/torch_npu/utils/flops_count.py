from dryrun.pytorch import unsimulated


class FlopsCounter:
    """Lets a script that logs its throughput run."""

    def start(self) -> None:
        unsimulated.note_no_effect("FlopsCounter", "its counts stay 0")

    stop = pause = resume = start

    def get_flops(self) -> list[int]:
        self.start()
        return [0, 0]
