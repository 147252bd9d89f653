"""The `redis` section."""

import re
from typing import Annotated, Any, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, TypeAdapter, ValidationError, field_validator, model_validator

from sidecar.config.model import Invalid, LocalPath, Model, Secret

PLACEHOLDER_HOST = "your.redis.host"  # What Higress's console writes.


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _address(default_port: int) -> BeforeValidator:
    def parse(value: Any) -> Address:
        try:
            parts = urlsplit("//" + value.strip().rpartition("://")[2].rstrip("/"))
            if parts.hostname and re.fullmatch(r"[\w.:%\[\]-]+", parts.netloc + parts.path, re.ASCII):
                return Address(parts.hostname, parts.port or default_port)
        except (AttributeError, ValueError):
            pass
        raise ValueError("must be host:port. The username, password and db have keys of their own")

    return BeforeValidator(parse)


class PasswordSecret(Model):
    namespace: str = ""
    name: str
    key: str = "password"


class Tls(Model):
    ca_file: LocalPath | None = Field(default=None, alias="caFile")
    cert_file: LocalPath | None = Field(default=None, alias="certFile")
    key_file: LocalPath | None = Field(default=None, alias="keyFile")


class Sentinel(Model):
    master: str
    addresses: tuple[Annotated[Address, _address(26379)], ...] = Field(min_length=1)
    username: str = ""
    password: Secret = SecretStr("")


class RedisConfig(Model):
    address: Annotated[Address, _address(6379)] | None = None
    username: str = ""
    password: Secret = SecretStr("")
    password_secret: PasswordSecret | None = Field(default=None, alias="passwordSecret")
    db: int = Field(default=0, ge=0)
    tls: Tls | None = None
    sentinel: Sentinel | None = None

    @model_validator(mode="before")
    @classmethod
    def _tls_from_scheme(cls, data: Any) -> Any:
        if isinstance(data, dict) and str(data.get("address")).startswith("rediss://") and not data.get("tls"):
            return {**data, "tls": {}}
        return data

    @field_validator("tls", mode="before")
    @classmethod
    def _tls_as_switch(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return value
        try:
            return {} if TypeAdapter(bool).validate_python(value) else None
        except ValidationError:
            raise ValueError("must be true, false, or a mapping with caFile, certFile and keyFile") from None

    @model_validator(mode="after")
    def _check_one_way_in(self) -> Self:
        if self.address is None and self.sentinel is None and (self.password or self.password_secret):
            raise Invalid("missing redis.address. Add it, or remove the redis section", "address")
        return self
