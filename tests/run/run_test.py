"""dp run as its users meet it, with a simulated probe and mocks of CUDA and NCCL."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

DP = os.environ["DP"]
QUERIES = str(Path(__file__).with_name("peer_queries.py"))
CORRUPT = ["--simulate", "k80-x4", "--fault", "peer-corrupt:1-2"]
needs_shim = unittest.skipUnless(os.environ.get("MOCK_NCCL"), "this build has no shim")


class RunCase(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir()
        self.environment = os.environ | {"TMPDIR": str(self.temporary)}

    def start(self, *arguments, dp=DP, variables=None, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [dp, "run", *arguments],
            env=self.environment | (variables or {}),
            cwd=self.folder,
            text=True,
            errors="replace",
            **(streams | options),
        )
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def run_dp(self, *arguments, status=0, text="", **options):
        """Returns the output, and the errors with their lines joined."""
        process = self.start(*arguments, **options)
        out, err = process.communicate(text, timeout=120)
        self.assertEqual(process.returncode, status, err)
        self.assertEqual(list(self.temporary.iterdir()), [])
        return out, " ".join(err.split())

    def report(self):
        return json.loads((self.folder / "r.json").read_text())


class Launcher(RunCase):
    def test_arguments_and_streams_pass_untouched(self):
        words = ["", "a b", "[1,2]", "--report", "--", "-h", "bench", "$HOME\n"]
        script = "import sys; print(ascii(sys.argv[1:]), input()); print('own', file=sys.stderr)"
        for dashes in (["--"], []):
            out, err = self.run_dp(*dashes, sys.executable, "-c", script, *words, text="in\n")
            self.assertEqual(out, f"{words!a} in\n")
            self.assertRegex(err, "^own dp run: .*no NCCL call")

    def test_the_exit_status_is_the_programs(self):
        self.run_dp("--", "sh", "-c", "exit 42", status=42)
        self.run_dp("--", "sh", "-c", "kill -USR2 $$", status=-signal.SIGUSR2)
        self.run_dp("--", "sh", "-c", "kill -KILL $$", status=-signal.SIGKILL)
        self.assertIn("No such file", self.run_dp("--", "./absent", status=127)[1])
        self.run_dp("--", str(self.folder), status=126)

    def test_wrong_usage_runs_nothing(self):
        touch = ["--", "touch", "ran"]
        self.assertIn("A program to run", self.run_dp("--", status=64)[1])
        self.assertIn("--reprot", self.run_dp("--reprot", "r", *touch, status=64)[1])
        self.assertIn("cannot be written", self.run_dp("--report", "no/r", *touch, status=64)[1])
        self.assertIn("DP_PROVE", self.run_dp(*touch, variables={"DP_PROVE": "?"}, status=64)[1])
        self.assertFalse((self.folder / "ran").exists())

    def test_signals_reach_the_program(self):
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            script = f"trap 'exit 7' {number}; echo up; while :; do sleep 0.01; done"
            process = self.start("--", "sh", "-c", script)
            process.stdout.readline()
            process.send_signal(number)
            self.assertEqual(process.wait(60), 7)

    def test_the_terminals_interrupt_arrives_once(self):
        script = (
            "import signal as s; s.pthread_sigmask(s.SIG_BLOCK, [2, 10]); print('up', flush=True)\n"
            "print(s.sigwait([2, 10]), flush=True); print(s.sigwait([2, 10]))"
        )
        terminal, device = pty.openpty()
        self.addCleanup(os.close, terminal)
        name = os.ttyname(device)
        process = self.start(
            *("--", sys.executable, "-c", script),
            start_new_session=True,
            preexec_fn=lambda: os.close(os.open(name, os.O_RDWR)),
        )
        self.addCleanup(os.close, device)
        process.stdout.readline()
        # While dp run is stopped, a second interrupt from it could not merge with the first.
        process.send_signal(signal.SIGSTOP)
        os.write(terminal, b"\x03")
        self.assertEqual(process.stdout.readline(), "2\n")
        process.send_signal(signal.SIGUSR1)
        process.send_signal(signal.SIGCONT)
        self.assertEqual(process.stdout.readline(), "10\n")

    def test_what_was_ignored_or_open_stays_so_and_nothing_else_is(self):
        def ignore():
            for number in (signal.SIGHUP, signal.SIGCHLD):
                signal.signal(number, signal.SIG_IGN)

        for look in (["grep", "^Sig[IB]", "/proc/self/status"], ["ls", "/proc/self/fd"]):
            plain = subprocess.check_output(look, preexec_fn=ignore, text=True)
            self.assertEqual(self.run_dp("--", *look, preexec_fn=ignore)[0], plain)

    def test_the_program_dies_with_dp_run(self):
        process = self.start("--", "sh", "-c", "echo up; exec sleep 100")
        process.stdout.readline()
        process.kill()
        started = time.monotonic()
        self.assertEqual(process.stdout.read(), "")
        self.assertLess(time.monotonic() - started, 50)

    def test_it_adds_to_the_users_preload_from_any_folder(self):
        install = self.folder / "my dp:1"
        install.mkdir()
        for file in ("dp", "libdp_hooks.so"):
            shutil.copy(Path(DP).with_name(file), install)
        own = os.environ["MOCK_CUDA"]
        out, err = self.run_dp(
            "--", "cat", "/proc/self/maps", dp=install / "dp", variables={"LD_PRELOAD": own}
        )
        self.assertIn(own, out)
        self.assertIn(str(install / "libdp_hooks.so"), out)
        self.assertNotIn("ld.so", err)

    def test_the_log_can_be_turned_off(self):
        self.assertEqual(self.run_dp(*CORRUPT, "true", variables={"DP_LOG": "off"}), ("", ""))

    def test_an_inner_dp_run_leaves_the_summary_to_the_outer(self):
        self.assertEqual(self.run_dp("--", DP, "run", "true")[1].count("no NCCL call"), 1)

    def test_ranks_under_a_launcher_give_one_summary(self):
        ranks = []
        for rank in range(3):
            job = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_PORT": "1"}
            # Only the first rank's machine has the fault, so the others must share its probe.
            probe = CORRUPT if rank == 0 else CORRUPT[:2]
            script = "echo $NCCL_P2P_DISABLE; cat"
            ranks.append(self.start(*probe, "sh", "-c", script, variables=job))
            self.assertEqual(ranks[-1].stdout.readline(), "1\n")
        errors = [rank.communicate(timeout=60)[1] for rank in ranks]
        self.assertEqual(errors[:2], ["", ""])
        self.assertIn("(corrupt): 1-2", errors[2])
        self.assertEqual(list(self.temporary.iterdir()), [])

    def test_a_job_does_not_use_what_a_killed_one_left(self):
        job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "1"}
        killed = self.start(*CORRUPT, "sh", "-c", "echo up; exec cat", variables=job)
        killed.stdout.readline()
        killed.kill()
        killed.wait()
        self.assertNotIn("corrupt", self.run_dp(*CORRUPT[:2], "true", variables=job)[1])


class HiddenLinks(RunCase):
    def closed(self, *options, gpus=4, **variables):
        out, self.summary = self.run_dp(
            *options, sys.executable, QUERIES, str(gpus), variables=variables
        )
        ways = json.loads(out)
        self.assertEqual(len(ways), 10)
        self.assertEqual(ways, dict.fromkeys(ways, ways["linked"]))
        return ways["linked"]

    def test_a_healthy_machine_is_left_as_it_is(self):
        self.assertEqual(self.closed(*CORRUPT[:2]), [])
        self.assertNotIn("hid", self.summary)
        self.assertNotIn("NCCL_P2P_DISABLE", self.run_dp(*CORRUPT[:2], "env")[0])

    def test_a_bad_link_is_closed_however_cuda_is_reached(self):
        for fault, state in (("corrupt", "corrupt"), ("hang", "hung"), ("711", "refused")):
            options = [*CORRUPT[:3], f"peer-{fault}:1-2", "--report", "r.json"]
            self.assertEqual(self.closed(*options), ["1>2", "2>1"])
            self.assertIn(f"({state}): 1-2", self.summary)
            self.assertEqual([link["state"] for link in self.report()["hidden_links"]], [state] * 2)
        environment = self.run_dp(*CORRUPT, "env")[0]
        self.assertIn("NCCL_P2P_DISABLE=1\n", environment)
        self.assertIn("DP_RUN_DISABLED_NCCL_P2P=1\n", environment)
        self.assertNotIn("DP_TRANSPORTS", environment)

    def test_a_process_with_another_mask_loses_the_same_link(self):
        self.assertEqual(self.closed(*CORRUPT, gpus=3, MOCK_FIRST_GPU="1"), ["0>1", "1>0"])

    def test_a_link_to_avoid_is_closed(self):
        self.assertEqual(self.closed(*CORRUPT[:2], DP_AVOID_LINKS="3-0"), ["0>3", "3>0"])

    def test_no_gpu_is_offered_more_peers_than_the_cap(self):
        closed = self.closed("--simulate", "pcie-x10", gpus=10)
        for gpu in range(10):
            peers = 9 - sum(link.startswith(f"{gpu}>") for link in closed)
            self.assertIn(peers, range(2, 9))
        self.assertEqual(self.closed("--simulate", "nvswitch-x8", gpus=8, DP_PEER_CAP="2"), [])

    def test_the_program_runs_without_a_gpu(self):
        options = [*CORRUPT[:3], "no-device", "--report", "r.json"]
        out, err = self.run_dp(*options, "echo", '"\\ é')
        self.assertEqual(out, '"\\ é\n')
        self.assertIn("the probe of the links failed", err)
        self.assertEqual(self.report()["program"], ["echo", '"\\ é'])


class Summary(RunCase):
    def test_it_says_what_was_protected(self):
        program = [os.environ["DP_TESTS"], "[under-dp-run]"]
        err = self.run_dp("--report", "r.json", "--", *program)[1]
        self.assertRegex(
            err, r"protected 4 ranks on GPUs 0,1,2,3 in process \d+, 3 operations: p2p"
        )
        self.assertIn("fallback: ", err)
        [communicator] = self.report()["communicators"]
        self.assertEqual(communicator["carried_bytes"], {"nccl": 0, "p2p": 3600, "staged": 0})
        self.assertEqual(communicator["fallbacks"][0]["cause"], "nccl-init")

    @needs_shim
    def test_it_says_what_went_to_nccl(self):
        out, err = self.run_dp("--report", "r.json", "--", os.environ["ONE_NODE_OF_MANY"])
        self.assertIn("failed 0", out)
        self.assertIn("a communicator of 8 ranks goes to NCCL, unprotected", err)
        self.assertIn("NOT protected: 1 rank", err)
        [communicator] = self.report()["communicators"]
        self.assertEqual((communicator["size"], communicator["protected"]), (8, False))

    @needs_shim
    def test_a_client_that_opens_nccl_by_path_reaches_the_shim_and_that_reaches_nccl(self):
        script = (
            "import ctypes as c, os; nccl = c.CDLL(os.environ['MOCK_NCCL']); version = c.c_int()\n"
            "nccl.ncclGetVersion(c.byref(version)); nccl.ncclGetLastError.restype = c.c_char_p\n"
            "for _ in range(2): nccl.ncclGroupStart()\n"
            "for _ in range(2): nccl.ncclGroupEnd()\n"
            "print(version.value, nccl.ncclGetLastError(None))"
        )
        plain = subprocess.check_output([sys.executable, "-c", script], text=True)
        self.assertEqual(plain, "21234 b'( ( ) ) '\n")
        # The shim passes no empty group on.
        self.assertEqual(self.run_dp(sys.executable, "-c", script)[0], "21234 b''\n")


if __name__ == "__main__":
    unittest.main()
