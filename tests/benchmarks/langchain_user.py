"""A user of LangChain, run by the clients benchmark in an environment that has LangChain."""

import json
from importlib.metadata import version
from typing import Literal
from unittest.mock import patch

import openai
import tiktoken
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel


class Verdict(BaseModel):
    word: Literal["yes"]


def default_embeddings_refusal():
    """OpenAI's vocabulary is a download, so tiktoken is given one of single bytes."""
    ranks = {bytes([number]): number for number in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    with patch("tiktoken.encoding_for_model", return_value=encoding):
        try:
            OpenAIEmbeddings().embed_query("a")
        except openai.BadRequestError as error:
            return error.message
    return ""


def main():
    result = {"version": version("langchain-openai")}
    for route in ("chat", "responses"):
        chat = ChatOpenAI(model="gpt-4o", use_responses_api=route == "responses")
        streamed = "".join(chunk.text for chunk in chat.stream("Hello"))
        result[route] = {
            "answered": chat.invoke("Hello").text.startswith("Counting:"),
            "streamed": streamed.startswith("Counting:"),
            "structured": chat.with_structured_output(Verdict).invoke("Hello").word == "yes",
        }
    vectors = OpenAIEmbeddings(check_embedding_ctx_length=False).embed_documents(["a", "b", "a"])
    result["embeddings"] = {
        "told_the_cure": "check_embedding_ctx_length=False" in default_embeddings_refusal(),
        "work_with_it": vectors[0] != vectors[1] and len(vectors) == 3,
    }
    print(json.dumps(result))


main()
