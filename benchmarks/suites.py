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

# An operator is KIND:SIZES; `operators.FORMS` names the sizes. These come from the models below.
MATMULS = (
    "matmul:197x768x3072",
    "matmul:197x3072x768",
    "matmul:197x768x768",
    "matmul:128x384x1536",
    "matmul:1500x384x384",
)
# From other models: BERT-base, CLIP's image and text encoders, DINOv2-small and Qwen2-0.5B.
HELD_OUT_MATMULS = (
    "matmul:384x768x2304",
    "matmul:257x1024x4096",
    "matmul:77x512x2048",
    "matmul:257x1536x384",
    "matmul:64x896x4864",
)
# The products of Llama-2-7B, for one token.
QUANTIZED_GEMVS = tuple(
    f"int4:1x{sizes}x{group}" for sizes in ("4096x4096", "11008x4096", "4096x11008") for group in (32, 128)
)
QUANTIZED_PREFILLS = ("int4:32x4096x4096x32", "int4:128x2048x2048x128", "int4:128x576x1536x32")
ROW_OPERATORS = (
    "attention:12x197x64",
    "attention:6x1500x64",
    "causal-attention:8x512x128",
    "softmax:2364x197",
    "softmax:1x49152",
    "layer-norm:197x768",
    "rms-norm:128x4096",
    "rms-norm:1x4096",
)

TRANSFORMERS = (
    "minilm",
    "vit",
    "whisper",
    "mobilevit",
    "smollm2-prefill",
    "smollm2-decode",
    "smollm2-int4-prefill",
    "smollm2-int4-decode",
)
