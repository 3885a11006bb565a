import subprocess
import sys

import pytest


@pytest.mark.jobs
def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_spec(server, tmp_path):
    finished = server.ended(server.train())
    (tmp_path / "known.toml").write_text(f'[parameters]\njob_id = "{finished["id"]}"\n', encoding="utf-8")
    options = [
        *("run", f"{server.url}/openapi.json", "--header", f"Authorization: Bearer {server.token}", "--seed", "0"),
        *("--checks", "not_a_server_error,response_schema_conformance,status_code_conformance"),
        *("--max-examples", "15", "--request-timeout", "120", "--suppress-health-check", "all"),
    ]
    # These load a model for each request, or would take the job away from the others.
    on_a_real_job = ["--exclude-operation-id-regex", "^(chat|push|delete_job)", "--phases", "fuzzing"]
    for arguments in (["--config-file", "known.toml", *options, *on_a_real_job], options):
        command = [sys.executable, "-m", "schemathesis.cli", *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-8000:] + result.stderr
