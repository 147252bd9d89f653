from sidecar.telemetry.redaction import hide, quote, redact


def test_a_hidden_value_is_replaced_in_each_form_that_libraries_print():
    hide("p@ss w/rd\\", "${env.PW}")
    assert redact("p@ss w/rd\\ p%40ss%20w%2Frd%5C 'p@ss w/rd\\\\'") == "${env.PW} ${env.PW} '${env.PW}'"


def test_a_password_that_is_a_plain_word_is_hidden_in_foreign_text_only():
    hide("Zebra")
    assert redact("Zebra is down") == "Zebra is down"
    assert quote("bad login root:Zebra for Zebras") == "bad login root:*** for Zebras"


def test_redacting_twice_changes_nothing():
    hide("team-key-1", "${secret.team-key-1.key}")
    assert redact(quote("team-key-1")) == "${secret.team-key-1.key}"


def test_foreign_text_becomes_one_short_line_without_credentials():
    assert quote("at https://user:pw@host/a\n\x1b[0m") == "at https://***@host/a [0m"
    assert len(quote("x" * 1000)) == 300
