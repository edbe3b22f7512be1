"""The driver's operations, done by running kcat."""

import json
import re
import subprocess
import tempfile
import threading

from channel import BackgroundConsumer, receipt
from librdkafka import translate

# Delimiters, which scenarios keep out of what kcat sends.
_END_OF_KEY, _END_OF_RECORD = b"\x1f", b"\x1e"
_CODES = {"Broker: Offset out of range": 1, "Broker: Message size too large": 10}


class KcatError(Exception):
    pass


def error_code(error):
    return next((code for text, code in _CODES.items() if text in str(error)), None)


def _command(bootstrap, settings, *options):
    properties = [f"-X{name}={value}" for name, value in translate(bootstrap, settings).items()]
    return ["kcat", "-b", bootstrap, *properties, *options]


class _Run:
    """A running kcat, whose standard error goes to a file so that it never blocks."""

    def __init__(self, command, **pipes):
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(command, stderr=self._log, **pipes)

    def finish(self):
        self.process.wait()
        with self._log:
            self._log.seek(0)
            said = self._log.read()
        if self.process.returncode != 0:
            raise KcatError(f"exit status {self.process.returncode}: {said[-2000:]}")
        return said


class Producer:
    """Partition, headers and nulls are options of a whole run, so kcat starts again when they change."""

    def __init__(self, bootstrap, settings):
        # -E: carry on while the broker is down. -vv: report each delivery.
        self._command = _command(bootstrap, settings, "-P", "-E", "-vv", "-K", _END_OF_KEY, "-D", _END_OF_RECORD)
        self._options = self._run = None
        self._receipts = []

    def send(self, topic, partition, key, value, headers, timestamp):
        line = (b"" if key is None else key + _END_OF_KEY) + (value or b"")
        if timestamp or not line or _END_OF_RECORD in line or line.count(_END_OF_KEY) != (key is not None):
            raise KcatError("kcat cannot send this record")
        options = ["-t", topic, "-p", str(partition), *(["-Z"] if value is None else [])]
        for name, content in headers:
            options += ["-H", name if content is None else name.encode() + b"=" + content]
        if options != self._options:
            self._finish_run()
            self._options, self._run = options, _Run(self._command + options, stdin=subprocess.PIPE)
        self._run.process.stdin.write(line + _END_OF_RECORD)
        self._run.process.stdin.flush()

    def _finish_run(self):
        if self._run:
            self._run.process.stdin.close()
            deliveries = re.findall(r"Message delivered to partition (\d+) \(offset (-?\d+)\)", self._run.finish())
            self._receipts += [receipt(int(partition), int(offset), None) for partition, offset in deliveries]

    def close(self):
        self._finish_run()
        return self._receipts


class Consumer(BackgroundConsumer):
    error_code = staticmethod(error_code)

    def run(self, bootstrap, settings, topic, offsets):
        # kcat reads one partition or all of them, from one offset.
        (offset,) = set(offsets.values())
        partition = ["-p", *offsets] if len(offsets) == 1 else []
        options = ["-C", "-J", "-u", "-t", topic, "-o", str(offset), *partition]
        if settings.get("auto.offset.reset") != "none":
            options.append("-E")
        run = _Run(_command(bootstrap, settings, *options), stdout=subprocess.PIPE)
        threading.Thread(target=lambda: self.stopping.wait() and run.process.kill(), daemon=True).start()
        for line in run.process.stdout:
            if self.stopping.is_set():
                break
            # kcat copies bytes into its JSON whether or not they are UTF-8.
            self._emit_envelope(json.loads(line.decode("latin-1")))
        try:
            run.finish()
        except KcatError:
            if not self.stopping.is_set():
                raise

    def _emit_envelope(self, envelope):
        def raw(text):
            return None if text is None else text.encode("latin-1")

        headers = [raw(text) for text in envelope.get("headers", [])]
        self.emit_record(
            **{name: envelope[name] for name in ("topic", "partition", "offset")},
            key=raw(envelope["key"]),
            value=raw(envelope["payload"]),
            headers=[(name.decode(), value) for name, value in zip(headers[::2], headers[1::2], strict=True)],
            timestamp=envelope["ts"],
            log_append_time=envelope["tstype"] == "logappend",
        )


def administer(op, bootstrap, **arguments):
    def ask(*options):
        run = _Run(_command(bootstrap, {}, *options), stdout=subprocess.PIPE)
        output = run.process.stdout.read()
        run.finish()
        return output

    match op:
        case "list_topics":
            return [each["topic"] for each in json.loads(ask("-L", "-J"))["topics"]]
        case "list_offset":
            return {"offset": int(ask("-Q", "-t", "{topic}:0:{timestamp}".format(**arguments)).split()[-1])}
    raise KcatError(f"kcat cannot {op}")
