"""A stdio MCP server without the SDK, so that it starts quickly. Its one tool can block."""

import json
import os
import sys
import time

TOOL = {"name": "identify", "inputSchema": {"type": "object"}}


def build_result(method, params):
    if method == "initialize":
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "gated", "version": "1"},
        }
    if method == "tools/list":
        return {"tools": [TOOL]}
    if method != "tools/call":
        return None
    if gate_path := params["arguments"].get("gate"):
        open(gate_path, "w").close()
        while os.path.exists(gate_path):
            time.sleep(0.01)
    return {"content": [{"type": "text", "text": f"{os.environ['VERSION']} {os.getpid()}"}]}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = build_result(request["method"], request.get("params"))
            error = {"code": -32601, "message": "Method not found"}
            body = {"result": result} if result else {"error": error}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | body), flush=True)
