# What every plus recipe adds. docs/accuracy.md names the source of each ingredient.
base: steady_agent
channel_exchange: 0.5
grey: 0.25
erase: 0.5
brightness: 0.3
contrast: 0.4
schedule: cosine
average: 0.999
test_flip: true
invert: auto
descriptor: auto
agent_pooling: regional
