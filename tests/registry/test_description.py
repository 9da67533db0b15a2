from trainrelay.registry.description import tell


class Described:
    text = ""

    def description(self, version):
        return self.text

    def set_description(self, version, text):
        self.text = text


def test_a_full_description_loses_its_oldest_sentences_and_no_note():
    tell(model := Described(), 1, "Registered", "2026-01-01")
    model.text += "\n\nWe met on 2026-01-02: keep it."
    for number in range(30):
        tell(model, 1, "Declined as champion", "2026-01-15", f"{number} {'x' * 300}")
    tell(model, 1, "Rolled back as champion", "2026-01-16", "y" * 300)

    assert model.text.startswith("Rolled back") and len(model.text) <= 5000
    assert ": 29 x" in model.text and ": 0 x" not in model.text
    assert model.text.endswith("Registered on 2026-01-01.\n\nWe met on 2026-01-02: keep it.")


def test_an_address_in_a_reason_makes_no_link():
    tell(model := Described(), 1, "Declined", "2026-01-15", "it lacks https://a.test, www.b.test")

    assert "a.test" in model.text and "://" not in model.text and "www." not in model.text
