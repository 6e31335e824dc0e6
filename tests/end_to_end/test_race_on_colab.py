"""The race where Colab's module is loaded. Colab shows only what the main thread does to a widget."""

import sys
import threading
from types import ModuleType

import psutil

from outheads import training_race
from outheads.widgets import race
from outheads.widgets.parts import still


def test_the_race_holds_its_cell_and_carries_on_after_an_interrupt(monkeypatch):
    shown, threads, draw = [], [], race.draw

    def draw_or_interrupt(image, figure):
        threads.append(threading.current_thread())
        draw(image, figure)
        if figure is not None and len(shown) == 1:
            raise KeyboardInterrupt

    monkeypatch.setitem(sys.modules, "google.colab", ModuleType("google.colab"))
    monkeypatch.setattr(race, "display", shown.append)
    monkeypatch.setattr(race, "draw", draw_or_interrupt)
    options = {"heads": ["trained", "ordinal"], "arch": "compact", "epochs": 6, "seeds": 2, "trials": 0, "n_jobs": 1}

    assert training_race(**options) is None
    first = race._Race.latest.run
    assert "Stopped. Run the cell again" in still(shown[0]) and not psutil.pid_exists(first.process.pid)
    training_race(**options)
    assert race._Race.latest.run.folder == first.folder
    assert "<td>ordinal</td>" in still(shown[1]) and "To repeat it" in still(shown[1])
    assert set(threads) == {threading.current_thread()}
