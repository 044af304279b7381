import codecs

import pytest

from extender.cli import sources
from extender.cli.main import build_parser, main
from extender.cli.setting_types import Address
from extender.cli.settings import Settings
from extender.errors import CommandError


@pytest.fixture
def load(tmp_path):
    def load(*flags, file=None, **environ):
        if file is not None:
            path = tmp_path / "settings.yaml"
            path.write_bytes(file if isinstance(file, bytes) else file.encode())
            flags = (*flags, "--config", str(path))
        return sources.load(Settings, vars(build_parser().parse_args(["serve", *flags])), environ)

    return load


def test_defaults(load):
    settings = load()
    assert settings.listen == Address("127.0.0.1", 8888)
    assert (settings.min_delay_on_failure, settings.max_delay_on_failure) == (1, 60)
    assert settings.num_retries_on_failure is None


def test_flags_beat_the_environment_which_beats_the_file(load):
    settings = load(
        "--wake-rate=3",
        file="wakeRate: 1\nwakeBurst: 1\nmaxWaitingPods: 1\n",
        EXTENDER_WAKE_RATE="2",
        EXTENDER_WAKE_BURST="2",
    )
    assert (settings.wake_rate, settings.wake_burst, settings.max_waiting_pods) == (3, 2, 1)


def test_the_environment_can_name_the_file(load, tmp_path):
    (tmp_path / "s.yaml").write_text("holdTimeout: 1m30s")
    assert load(EXTENDER_CONFIG=str(tmp_path / "s.yaml")).hold_timeout == 90


CLEAN = "listen: 127.0.0.1:9000\nschedulerNames: [one, two]\nmaxBodySize: 200Mi\nlogLevel: debug\n"


@pytest.mark.parametrize(
    "file",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        f"# ours\n---\n{CLEAN}kubeconfig:\n---\n",
        "listen: ' 127.0.0.1:9000'\nschedulerNames: one, two,\n"
        "maxBodySize: 200 MiB\nlogLevel: DEBUG",
    ],
    ids=["Windows", "UTF-16", "markers and an empty value", "typed loosely"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, file):
    assert load(file=file) == load(file=CLEAN) != load(file="# nothing yet\n") == load()


@pytest.mark.parametrize(
    ("text", "expected"), [("[::1]:80", ("::1", 80)), (":8888", ("0.0.0.0", 8888))]
)
def test_addresses(load, text, expected):
    assert load("--listen", text, "--allow-unauthenticated").listen == expected


def test_variables_that_kubernetes_sets_for_a_service_are_not_settings(load):
    names = ["SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "PORT_80_TCP_ADDR", "METRICS_PORT"]
    assert load(**{f"EXTENDER_{name}": "x" for name in names}) == load()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"file": "holdTimeot: 1s"}, "unknown setting 'holdTimeot' .* did you mean holdTimeout"),
        ({"file": "log_level: info"}, "did you mean logLevel"),
        ({"EXTENDER_LISTN": "x"}, "'EXTENDER_LISTN' in the environment; .* EXTENDER_LISTEN"),
        ({"file": "holdTimeout: 30"}, "holdTimeout in .* is 30: must be a duration with its unit"),
        ({"file": "holdTimeout: -1s"}, "holdTimeout in .* greater than"),
        ({"file": "wakeBurst: true"}, "wakeBurst in .* must be a number"),
        ({"file": "wakeRate: .nan"}, "wakeRate in "),
        ({"file": "schedulerNames: [1]"}, "schedulerNames in .* string"),
        ({"EXTENDER_LISTEN": "8888"}, "EXTENDER_LISTEN is '8888': must be HOST:PORT"),
        ({"EXTENDER_LISTEN": "a:99999"}, "must be HOST:PORT"),
        ({"EXTENDER_MAX_BODY_SIZE": "big"}, "EXTENDER_MAX_BODY_SIZE .* must be a size"),
        ({"file": "minDelayOnFailure: 2m"}, "minDelayOnFailure must not exceed maxDelayOnFailure"),
        ({"file": "wakeRate: 1\nwakeRate: 2"}, 'line 2: found duplicate key "wakeRate"'),
        ({"file": "listen: [\n"}, "not valid YAML: line 2"),
        ({"file": "listen: 0.0.0.0:80"}, "set tlsClientCaFile, or --allow-unauthenticated"),
        ({"file": "{listen: 'host:80', tlsCertFile: a, tlsKeyFile: b}"}, "set tlsClientCaFile"),
        ({"file": "tlsClientCaFile: ca"}, "TLS needs both"),
        ({"file": "lease: name"}, "lease in "),
        ({"file": "- listen"}, "must be one mapping"),
        ({"file": "wakeRate: 1\n---\nwakeRate: 2"}, "must be one mapping"),
        ({"file": "listen: " + "[" * 5000 + "]" * 5000}, "nested too deeply"),
        ({"file": "#" * 2**21}, "larger than 1 MiB"),
        ({"EXTENDER_CONFIG": "missing.yaml"}, "cannot read settings file missing.yaml"),
    ],
)
def test_a_wrong_setting_is_named(load, given, words):
    with pytest.raises(CommandError, match=words):
        load(**given)


def test_a_value_that_expands_without_bound_is_refused_unexpanded(load):
    levels = [f"&l{n + 1} [{', '.join([f'*l{n}'] * 9)}]" for n in range(12)]
    for name in ("listen", "holdTimeout", "maxBodySize"):
        with pytest.raises(CommandError, match=name):
            load(file=f"{name}: [&l0 [x], {', '.join(levels)}]")


@pytest.mark.parametrize("flag", ["--hold-timeout=soon", "--hold-timeot=1s"])
def test_start_up_stops_with_one_line(capsys, flag):
    with pytest.raises(SystemExit) as stop:
        main(["serve", flag])
    (line,) = (capsys.readouterr().err or stop.value.code).splitlines()
    assert stop.value.code
    assert flag.partition("=")[0] in line


def test_providers_read_the_same_from_every_source(load):
    expected = {"latency": ("one", 1), "jitter": ("::1", 2)}
    assert load("--provider=latency=one:1", "--provider", "jitter=[::1]:2").providers == expected
    assert load(EXTENDER_PROVIDERS="latency = one:1, jitter=[::1]:2,").providers == expected
    assert load(file="providers:\n  latency: one:1\n  jitter: '[::1]:2'").providers == expected
    for wrong, words in [("one:1", "RULE=HOST:PORT"), ("a=:1", "host"), ("a=b:1,a=c:1", "two")]:
        with pytest.raises(CommandError, match=f"--provider .*{words}"):
            load("--provider", wrong)


def test_turnbuckle_s_arguments_can_be_pasted_in(load):
    settings = load(
        file="debug: true\nminDelayOnFailure: 30s\nmaxDelayOnFailure: 60s\nnumRetriesOnFailure: 3\n"
        "fallbackOnNoOffers: false\nretryOnNoOffers: true\ncallTimeout: 15s\nrequeuePeriod: 5s\n"
        "updateWorkerPeriod: 5s\nplannerNodeQueueSize: 300\n"
    )
    assert settings.ignored == [
        "debug",
        "plannerNodeQueueSize",
        "requeuePeriod",
        "updateWorkerPeriod",
    ]
    assert settings.retry_on_no_offers is load("--retry-on-no-offers").retry_on_no_offers is True
    assert load().ignored == []


@pytest.mark.parametrize(
    "text",
    [
        "sharedPools: a+b,c+d",
        "sharedPools: ' a + b , c+d, '",
        "sharedPools: [a+b, c+d]",
        "sharedPools:\n  - [a, b]\n  - - c\n    - d",
    ],
)
def test_shared_pools_as_people_write_them(text):
    assert sources.load(Settings, {}, {}, ("file", text)).shared_pools == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("[a, b]", "groups of two or more"),
        ("a+", "groups of two or more"),
        ("{a: b}", "groups of two or more"),
        ("[[a, [b]]]", "groups of two or more"),
        ("a+b,b+c", "StorageClass b is named twice"),
    ],
)
def test_shared_pools_that_cannot_be_meant(value, words):
    with pytest.raises(CommandError, match=words):
        sources.load(Settings, {}, {}, ("file", f"sharedPools: {value}"))
