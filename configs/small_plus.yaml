# The default for a CPU or a small set. Chosen on validation splits of three sets; see docs/accuracy.md.
base: [small, plus]
height: 128
width: 64
norm: own
backbone_rate: 0.6
blend: 0.7
epochs: 4
least_images: 3
erase: 0  # it only cost accuracy in runs this short
average: 0.99
test_flip: false  # a search does not flip, and it cost 8 points on one set
actor_lr: 0.001  # the run is short
critic_lr: 0.003
