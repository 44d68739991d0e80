"""What the benchmarks run. A layer is Cin,Cout,size,filter,stride[,gGROUPS][,nBATCH]."""

# The layers that the planner was developed on.
DENSE_LAYERS = (
    "3,64,224,7,2",
    "64,64,56,3,1",
    "128,128,28,3,1",
    "256,256,14,3,1",
    "512,512,7,3,1",
    "64,256,56,1,1",
    "1024,256,14,1,1",
    "96,24,56,1,1",
)
DEPTHWISE_LAYERS = ("144,144,56,3,1,g144", "576,576,14,3,2,g576")

# Chosen after the planner was written, and never tuned on. A size may be HEIGHTxWIDTH.
HELD_OUT_LAYERS = (
    "3,32,299,3,2",
    "80,192,73,3,1",
    "128,32,34,3,1",
    "256,512,28,3,1",
    "384,384,13,3,1",
    "32,96,45,5,2",
    "48,192,27,1,1",
    "432,432,17,1,1",
)
# Held out too: larger batches and images.
LARGE_LAYERS = (
    "64,96,48,3,1,n4",
    "192,192,24,3,1,n4",
    "320,320,12,3,1,n4",
    "384,128,24,1,1,n4",
    "3,32,1080x1920,5,2",
    "32,32,1080x1920,3,1",
    "64,128,360x640,3,2",
    "128,128,135x240,3,1",
)

NETWORKS = ("resnet18", "resnet50", "mobilenet_v2")
COMPILED_NETWORKS = ("resnet18", "resnet50")
