"""The starter model: SmolLM2-135M-Instruct, which its publisher offers only as safetensors."""

from fitroom.core.model import Model, ModelFile, Repository, Sampling

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
_PUBLISHED = {
    "config.json": (861, "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a"),
    "tokenizer_config.json": (
        3_764,
        "4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df",
    ),
    "tokenizer.json": (
        2_104_556,
        "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c",
    ),
    "model.safetensors": (
        269_060_552,
        "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
    ),
}
# The commit is fixed, so that the starter needs no listing and is the same model for everybody.
SOURCES = tuple(ModelFile(name, *facts, REPO, _COMMIT) for name, facts in _PUBLISHED.items())
MODEL = Model(
    ref="starter",
    name="SmolLM2-135M-Instruct",
    quant="Q8_0",
    files=(ModelFile("SmolLM2-135M-Instruct-Q8_0.gguf", 144_810_496),),
    sampling=(("direct", Sampling(0.2, 0.9, 40, 0, 0)),),
    geometry="starter",
)
STARTER = Repository(
    ref=MODEL.ref,
    title="Starter (SmolLM2-135M)",
    models=(MODEL,),
    summary=(
        "A tiny chat model that checks the whole chain in about a minute, before a big download. "
        "It knows little. It comes from its publisher (271 MB) and is converted here."
    ),
    licence="apache-2.0",
    card_url=f"https://huggingface.co/{REPO}",
)
