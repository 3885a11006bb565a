from typing import Any


class Refusal(Exception):
    """An answer to a request, in the shape that DataArc's clients know."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.status, self.code, self.message = status, code, message

    def body(self) -> dict[str, Any]:
        return {"detail": {"error": {"code": self.code, "message": self.message}}}
