"""Runs a notebook's cells in IPython. Each tries another learning rate, and shows its learner."""

import sys

from IPython.core.interactiveshell import InteractiveShell

SET_UP = """
import timm, torch
torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])

class Learner:
    def __init__(self, rate):
        self.model = timm.create_model("convnext_base").cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=rate)

    def fit(self):
        for _ in range(3):
            self.optimizer.zero_grad()
            images, labels = torch.randn(8, 3, 224, 224).cuda(), torch.randint(1000, (8,)).cuda()
            torch.nn.functional.cross_entropy(self.model(images), labels).backward()
            self.optimizer.step()
        return self
"""
TRIAL = """
learner = Learner({rate})
learner.fit()
"""

shell = InteractiveShell.instance(colors="nocolor")
for cell in [SET_UP, *(TRIAL.format(rate=rate) for rate in (1e-2, 1e-3, 1e-4, 1e-5, 1e-6))]:
    if not shell.run_cell(cell, store_history=True).success:
        sys.exit(1)
