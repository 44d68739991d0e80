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
HELD_OUT_LAYERS: tuple[str, ...] = ()

NETWORKS = ("resnet18", "resnet50", "mobilenet_v2")
COMPILED_NETWORKS = ("resnet18", "resnet50")
