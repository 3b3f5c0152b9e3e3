"""What calibration gains on a trained model, from a short text of one kind, on another."""

from ggufsmith.calibrate.importance import calibrate
from ggufsmith.convert import convert
from support import peers, trained
from support.measures import mean_kl

# The hardest kind found: a language that the model hardly knows, and that it is not scored on.
RUSSIAN = (
    "Поезд пришёл на станцию рано утром, когда город ещё спал. Мы оставили вещи в гостинице и "
    "пошли к реке, где рыбаки уже чинили сети. Старый мост построили двести лет назад, и с тех "
    "пор его дважды сносило весенней водой. На рынке продавали мёд, яблоки и тёплый хлеб. Хозяйка "
    "книжной лавки рассказала, что зимой дорогу часто заносит снегом, поэтому почта приходит раз "
    "в неделю. После обеда начался дождь, и мы долго сидели в музее, разглядывая карты и письма. "
    "Чтобы сохранить файл, выберите папку и нажмите кнопку. Если соединение прервано, повторите "
    "попытку через несколько минут. Учёные считают, что климат этих мест стал заметно мягче, хотя "
    "причины до конца не ясны. Вечером в парке играл оркестр, дети бегали вокруг фонтана, а мы "
    "спорили о том, стоит ли ехать дальше на север или лучше вернуться домой до конца месяца. "
)


def test_a_thousand_tokens_of_another_language_beat_no_text_and_an_imatrix(tmp_path):
    model, text = peers.checkpoint(peers.SMOLLM2), tmp_path / "text.txt"
    text.write_text(3 * RUSSIAN)
    ids, truth = trained.reference(peers.SMOLLM2)
    calibrate(model, text, tmp_path / "imatrix.gguf", chunks=2)

    def loss(name, **options):
        (path,) = convert(model, tmp_path / f"{name}.gguf", size="95MB", **options)
        return mean_kl(truth, peers.stock_logits(path, ids))

    fitted = loss("fitted", calibrate=text, calibration_tokens=1024)
    assert fitted < 0.6 * loss("plain")
    assert fitted < loss("guided", imatrix=tmp_path / "imatrix.gguf")
