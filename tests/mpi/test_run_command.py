"""`unhang run` on programs with no MPI, and on files that it has to refuse, from both commands."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mpi_programs import command

from asking import Asker
from native_support import CC, prefix
from support import clean_env, kill_tree, run, run_ok

pytestmark = pytest.mark.timeout(600)

PYTHON = [sys.executable, "-m", "unhang", "run"]

SHOWS_ITSELF = """
    #include <stdio.h>
    #include <stdlib.h>
    int main(int argc, char** argv, char** variables) {
      for (int i = 0; i < argc; i++) printf("argument %s\\n", argv[i]);
      while (*variables) printf("variable %s\\n", *variables++);
      fflush(stdout);
      system("grep -c libunhang /proc/self/maps; grep SigIgn /proc/self/status");
      return 3;
    }"""


@pytest.fixture(params=["native", "python"])
def unhang_run(request):
    return command() if request.param == "native" else PYTHON


def compiled(source, folder, *flags, name="program"):
    (folder / f"{name}.c").write_text(source)
    run_ok([CC, folder / f"{name}.c", *flags, "-o", folder / name])
    return folder / name


@pytest.mark.parametrize("preload", [{}, {"LD_PRELOAD": ""}, {"LD_PRELOAD": "libm.so.6"}])
def test_a_program_is_guarded_and_neither_it_nor_its_child_sees_a_trace(
    unhang_run, preload, tmp_path
):
    words = [compiled(SHOWS_ITSELF, tmp_path), "--help", "", "two words"]
    # Python would otherwise set a locale.
    env = preload | {"LC_ALL": "C.UTF-8"}
    plain, guarded = run(words, env=env), run([*unhang_run, *words], env=env)
    assert sorted(guarded.stdout.splitlines()) == sorted(plain.stdout.splitlines())
    assert guarded.returncode == 3
    assert guarded.stderr.endswith(": the program called exit(3)\n")
    assert guarded.stderr.count("\n") == 1


def test_a_program_is_found_on_the_path_and_can_be_asked(unhang_run):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*unhang_run, "cat"], env=clean_env(), **pipes) as cat:
        try:
            os.write(cat.stdin.fileno(), b"ready\n")
            assert cat.stdout.readline() == b"ready\n"
            answer = Asker(prefix() / "bin" / "unhang").json(cat.pid)
            assert (answer["program"], answer["world_size"]) == ("cat", 1)
            cat.stdin.close()
            assert cat.wait(60) == 0
        finally:
            kill_tree(cat)


def test_a_shell_script_runs_and_its_children_are_plain(unhang_run, tmp_path):
    script = tmp_path / "job"
    script.write_text("#!/bin/bash\nenv | grep -c 'LD_PRELOAD\\|_UNHANG'\nexit 0\n")
    script.chmod(0o755)
    result = run([*unhang_run, "job"], cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


def test_a_python_file_runs_as_a_script_whatever_its_name(unhang_run, tmp_path):
    script = tmp_path / "train"
    script.write_text(
        "#!/usr/bin/env python3\nimport sys\nprint('unhang' in sys.modules, sys.argv[1])"
    )
    script.chmod(0o755)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert run_ok([*unhang_run, script, "-x"], env={"PATH": path}).stdout == "True -x\n"


def test_a_ranks_script_joins_no_job_and_is_told_where_the_guard_belongs(tmp_path):
    script, cards = tmp_path / "job", tmp_path / "cards"
    script.write_text('#!/bin/sh\n"true"\n')
    script.chmod(0o755)
    env = {"RANK": 0, "WORLD_SIZE": 2, "UNHANG_RENDEZVOUS": cards}
    assert "straight before the trainer" in run_ok([*command(), script], env=env).stderr
    assert not cards.exists()


def test_python_itself_is_refused():
    result = run([*command(), sys.executable, "train.py"])
    assert result.returncode == 2 and "give the script itself" in result.stderr


def test_main_may_end_by_pthread_exit(tmp_path):
    source = """
        #include <pthread.h>
        #include <stdio.h>
        static void* work(void* first) {
          return pthread_join((pthread_t)first, NULL), puts("done"), NULL;
        }
        int main(void) {
          pthread_t thread;
          pthread_create(&thread, NULL, work, (void*)pthread_self());
          pthread_exit(NULL);
        }"""
    assert run_ok([*command(), compiled(source, tmp_path, "-pthread")]).stdout == "done\n"


def test_a_program_keeps_an_earlier_library_that_lacks_what_the_stub_calls(tmp_path):
    source = 'const char* unhang_last_error(void) { return "earlier"; }'
    flags = ["-shared", "-fPIC", "-Wl,-soname,libunhang.so.0"]
    library = compiled(source, tmp_path, *flags, name="libunhang.so.0")
    main = """
        #include <stdio.h>
        const char* unhang_last_error(void);
        int main(void) { puts(unhang_last_error()); }"""
    program = compiled(main, tmp_path, library, f"-Wl,-rpath,{tmp_path}")
    assert run_ok([*command(), program]).stdout == "earlier\n"


def test_a_missing_file_is_named(unhang_run, tmp_path):
    result = run([*unhang_run, tmp_path / "nothing"])
    assert result.returncode == 2
    assert "nothing" in result.stderr and "ive the path of a" in result.stderr


def test_a_static_binary_is_refused_unless_the_guard_is_off(unhang_run, tmp_path):
    program = compiled("int main(void) { return 5; }", tmp_path, "-static")
    result = run([*unhang_run, program])
    assert result.returncode == 2
    assert "is not a dynamically linked program" in result.stderr
    assert run([*unhang_run, program], env={"UNHANG_DISABLE": 1}).returncode == 5


def test_a_file_that_cannot_run_says_why(tmp_path):
    program = compiled("int main(void) { return 0; }", tmp_path)
    result = run([*command(), program], env={"UNHANG_GRACE": "soon"})
    assert result.returncode == 2 and "UNHANG_GRACE" in result.stderr

    program.chmod(0o644)
    result = run([*command(), program])
    assert result.returncode == 2 and "Permission denied" in result.stderr

    image = bytearray(program.read_bytes())
    image[18] ^= 1  # e_machine
    program.write_bytes(image)
    result = run([*command(), program])
    assert result.returncode == 2 and "another kind of machine" in result.stderr


def test_an_mpi_that_cannot_be_wrapped_is_named_and_the_program_runs(tmp_path):
    mpi = "int PMPI_Init(void) { return 0; } int PMPI_Comm_rank(void) { return 0; }"
    main = "int PMPI_Init(void); int main(void) { return PMPI_Init(); }"
    library = compiled(mpi, tmp_path, "-shared", "-fPIC", name="libothermpi.so")
    result = run_ok([*command(), compiled(main, tmp_path, library)])
    assert "the MPI in libothermpi.so is neither Open MPI nor MPICH" in result.stderr
    result = run_ok([*command(), compiled(mpi + main, tmp_path)])
    assert "has MPI linked statically, so each rank is guarded alone" in result.stderr


def test_a_program_under_address_sanitizer_runs(tmp_path):
    program = compiled(SHOWS_ITSELF, tmp_path, "-fsanitize=address,undefined")
    result = run([*command(), program], env={"UNHANG_REPORT": tmp_path / "report"})
    assert (result.returncode, "Sanitizer" in result.stderr) == (3, False)
    assert "LD_PRELOAD" not in result.stdout
    assert json.loads((tmp_path / "report").read_text())["kind"] == "error"


def test_the_prefix_may_have_a_blank_in_its_path(tmp_path):
    moved = tmp_path / "my tools"
    for folder in ("bin", "lib"):
        shutil.copytree(prefix() / folder, moved / folder, symlinks=True)
    words = [compiled(SHOWS_ITSELF, tmp_path)]
    result = run([moved / "bin" / "unhang", "run", *words])
    assert sorted(result.stdout.splitlines()) == sorted(run(words).stdout.splitlines())
    assert "exit(3)" in result.stderr
