"""The shapes of requests and answers."""

import json
from typing import Any, Literal

from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from trl_ext.server.store import Kind, Status

REPOSITORY = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,95}/[A-Za-z0-9][A-Za-z0-9_.-]{0,95}$"


class AsciiResponse(JSONResponse):
    """Users' text may hold half of a surrogate pair, which only an escape can carry."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


class EventStream(StreamingResponse):
    media_type = "text/event-stream"


EVENT = {"type": "object", "properties": {name: {"type": "string"} for name in ("id", "event", "data")}}
SENDS_EVENTS: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"content": {EventStream.media_type: {"itemSchema": EVENT}}}},
}


class Problem(BaseModel):
    """`detail` is `{"error": {"code": ..., "message": ...}}`, or plain text for what is not found."""

    detail: dict[str, Any] | str


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class NewJob(_Request):
    kind: Kind
    method: str | None = Field(None, description="For `train`.", max_length=50)
    name: str = Field("", max_length=200)
    config: dict[str, Any] = Field(description="The command's options. `GET /api/forms/{kind}` lists them.")


class Resumption(_Request):
    token_budget: int | None = Field(None, gt=0, description="A synthesis's new budget. Null lifts it.")


class JobSummary(BaseModel):
    id: str
    kind: Kind
    method: str | None
    name: str
    title: str = Field(description="Its name, or one that is made up for it.")
    model: str | None
    data: list[str]
    status: Status
    error: str | None
    warnings: list[str] = Field(description="Such as that it learnt nothing, or stopped early.")
    created: str
    updated: str
    output: str = Field(description="What to name in another job's config.")
    progress: dict[str, Any] | None = None


class SavedModel(BaseModel):
    path: str = Field(description="What to name in another job's config, or as the `model` of a chat or download.")
    label: str = Field(description="Which checkpoint, or which run of a comparison. Empty for a job's own result.")
    adapter_of: str | None = Field(description="If it is an adapter, the model that it needs.")


class JobDetail(JobSummary):
    models: list[SavedModel] = Field(description="Those that it has saved, the best first.")
    logged_warnings: list[str] = Field(description="The warnings in its log, such as of rows that were dropped.")
    config: dict[str, Any]
    needs: list[str] = Field(description="The jobs that it waits for.")
    command: str = Field(description="Does the same, in the workspace.")
    result: dict[str, Any] | None


class JobList(BaseModel):
    jobs: list[JobSummary]
    total: int


class Entry(BaseModel):
    path: str
    name: str
    detail: str
    serves_as: list[Literal["model", "data", "documents", "images", "template"]]


class Catalog(BaseModel):
    entries: list[Entry]
    names: dict[str, str] = Field(description="Of each upload and each job's output, by its path.")


class Preview(_Request):
    data: str = Field(max_length=500)
    encoding: str | None = Field(None, description="Of a text file. Without it, it is detected.", max_length=50)
    split: str | None = Field(None, description="Of a folder, or the sheet of a workbook.", max_length=200)
    sample_by: Literal["line", "paragraph", "document"] | None = None


class DataCheck(Preview):
    model: str | None = Field(None, description="Whose tokenizer shows the tokens that carry loss.", max_length=500)
    task: Literal["sft", "preference", "unpaired", "prompt", "text"] | None = None
    columns: str | None = Field(None, max_length=2000)
    as_chat: bool = False
    max_length: int = Field(1024, ge=2, le=2**24, description="As in training. It needs a `model`.")


class Push(_Request):
    repo_id: str = Field(pattern=REPOSITORY)
    private: bool = True
    hf_token: str | None = Field(None, description="It is not kept. Without it, the operator's login is used.")
    commit_message: str | None = None


class Turn(_Request):
    role: Literal["system", "user", "assistant"]
    content: str


class Chat(_Request):
    messages: list[Turn] = Field(min_length=1)
    model: str | None = Field(None, description="One of the job's `models`. Without it, the first.", max_length=500)
    temperature: float = Field(0.7, ge=0, le=10)
    max_new_tokens: int = Field(512, ge=1, le=8192)
