"""Importing this gives the process a simulated GPU. The GPU kit's rehearsal does so as Python starts."""

import atexit
import tempfile
import traceback
from contextlib import ExitStack
from pathlib import Path

from tests.simulation.fixtures import has_a_real_driver, simulation_in
from tests.simulation.pytorch import torch_on

assert not has_a_real_driver(), "a rehearsal needs a machine with no NVIDIA driver"
with tempfile.TemporaryDirectory() as folder:
    simulation = simulation_in(Path(folder))
for_ever = ExitStack()
driver = for_ever.enter_context(simulation.running())
for_ever.enter_context(torch_on(driver))
atexit.register(lambda: list(map(traceback.print_exception, driver.faults)))
