from fitroom.core.gauges import GaugeState, GpuReading, Readings, Sample
from fitroom.ui.server.charts import Charts


def test_the_vram_chart_follows_a_card_that_an_engine_calls_by_another_id(qtbot, runtime):
    def vram_after(card_id, used_mib):
        card = GpuReading(card_id, "RTX 3060", 12288, used_mib)
        readings = Readings(ram_mib=32768, ram_used_mib=4096, swap_used_mib=0, gpus=(card,))
        charts._show(GaugeState(readings, history=(Sample(0, readings),)))
        return next(c.value.text() for c in charts.charts if c.meter.title.startswith("VRAM"))

    qtbot.addWidget(charts := Charts(runtime))
    charts.show()
    assert vram_after("CUDA0", 600) == "600 MiB of 12 GiB"
    assert vram_after("Vulkan0", 800) == "800 MiB of 12 GiB"
