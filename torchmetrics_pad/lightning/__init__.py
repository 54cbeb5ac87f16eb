"""The Lightning integration, which is the only code that accesses a Trainer.

`callback` scores the outputs of steps. `attached` and `attached_hooks` serve attached metrics,
which are those that a LightningModule holds as submodules. `padding` excludes the samples that a
distributed sampler duplicates. `internals` reads Lightning's private attributes for all of them.
"""
