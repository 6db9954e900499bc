"""A pytest plugin that reports as the tests run, so that a run that is killed has said it all.

It prints each failure, each of the library's warnings, each figure that a test gave to
`record_property`, and after an interrupt the tests that were under way. `scripts/qualify-gpu`
repeats the lines that begin with FAILED and UNFINISHED in its summary.
"""


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # pytest-xdist passes its workers' reports on
        config.pluginmanager.register(_Reporter(config))


class _Reporter:
    def __init__(self, config):
        self._config, self._running = config, set()

    def pytest_runtest_logstart(self, nodeid):
        self._running.add(nodeid)

    def pytest_runtest_logfinish(self, nodeid):
        self._running.discard(nodeid)

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            for name, value in report.user_properties:
                self._print(f"{name}: {value}")
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report):
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            cause = (crash.message if crash else report.longreprtext).partition("\n")[0]
            self._print(f"FAILED {report.nodeid}: {cause:.160}\n{report.longreprtext}")

    def pytest_warning_recorded(self, warning_message):
        if warning_message.category.__name__ == "TrainerRankWarning":
            self._print(f"Warning: {warning_message.message}")

    def pytest_keyboard_interrupt(self):
        for nodeid in sorted(self._running):
            self._print(f"UNFINISHED {nodeid}")

    def _print(self, text):
        terminal = self._config.get_terminal_writer()
        if terminal.width_of_current_line:
            terminal.line()
        terminal.write(f"{text}\n", flush=True)
