# A narrow ResNet-18 on synthetic people: quick, and with nothing to download.
data: synthetic
backbone: resnet18
weights: random
blocks: [1, 1, 1]
channels: 16
embedding: 32
agent_channels: 16
stripes: 4
height: 64
width: 32
pad: 2
lr: 0.03
backbone_rate: 1.0
epochs: 12
warmup_epochs: 1
milestones: [9]
score_untrained: true
