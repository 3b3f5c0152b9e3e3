"""What calibration gains on a trained model, from a short text of one kind, on another."""

from ggufsmith.calibrate.importance import calibrate
from ggufsmith.convert import convert
from support import peers, trained
from support.measures import mean_kl


def test_a_thousand_tokens_of_markdown_beat_no_text_and_an_imatrix(tmp_path):
    model, text = peers.checkpoint(peers.SMOLLM2), peers.source() / "CONTRIBUTING.md"
    ids, truth = trained.reference(peers.SMOLLM2)
    calibrate(model, text, tmp_path / "imatrix.gguf", chunks=2)

    def loss(name, **options):
        (path,) = convert(model, tmp_path / f"{name}.gguf", size="95MB", **options)
        return mean_kl(truth, peers.stock_logits(path, ids))

    fitted = loss("fitted", calibrate=text, calibration_tokens=1024)
    assert fitted < 0.6 * loss("plain")  # 0.47
    assert fitted < loss("guided", imatrix=tmp_path / "imatrix.gguf")  # 0.89
