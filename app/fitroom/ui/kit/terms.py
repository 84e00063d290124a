"""The words of the trade, explained once for every page that uses them."""

QUANT = (
    "A quant is a compressed copy of a model. A smaller one needs less memory and runs faster, "
    "and strays further from the original."
)
QUALITY = "How close the answers stay to the original's. Below four bits they can drift or loop."
CONTEXT = (
    "How much text the model can hold at once, in tokens. A token is about three quarters of a "
    "word. A longer context needs more memory, for its KV cache."
)
MTP = (
    "Multi-token prediction: the model drafts a few tokens ahead and checks them together. "
    "The share of drafts that it accepts decides how much faster that is."
)
SPEED = "Tokens a second. People read about 5, and above 20 feels quick. ~ marks an estimate."
TRY_ON = (
    "Measure the real speed and memory use on this computer, with about 10 MB of traffic and "
    "without downloading the model."
)
