# The paper's text, without this package's departures from it.
base: agent_as_printed
triplet_reduction: sum
norm: shared
bases: 6
stem_bases: 6
backbone_rate: 1
warmup_epochs: 0
