# No gradient step: ImageNet's ResNet-18 under a metric that is fitted in closed form. It takes seconds.
base: small
height: 128
width: 64
epochs: 0
mixup: none
n_d: 0
descriptor: layers
invert: auto  # with too few people to hold any out, this decides on edges
holdout: 0.33  # the network trains on no one, so this costs nothing
report: false
