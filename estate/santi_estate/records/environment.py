"""Variables that a soul or a strand declares for its turn shells."""

from typing import Literal

from msgspec import Struct

from santi_estate.errors import InvalidError, NotFoundError
from santi_estate.ids import Timestamp
from santi_estate.records.souls import require_live_soul
from santi_estate.records.strands import STRANDS
from santi_estate.storage.table import Table, Txn, join_key

Owner = Literal["soul", "strand"]


class Declaration(Struct):
    scope: Owner
    owner: str
    name: str
    value: str
    created: Timestamp
    updated: Timestamp


class DeclarationChanged(Struct):
    """A declaration was set, or deleted if `declaration` is None."""

    scope: Owner
    owner: str
    name: str
    declaration: Declaration | None


DECLARATIONS: Table[Declaration] = Table("declarations", Declaration)
# Every `env://` value ever declared. The referenced secrets stay masked after a deletion.
REFERENCES: Table[None] = Table("declared_references", None)


def set_declaration(txn: Txn, scope: Owner, owner: str, name: str, value: str) -> Declaration:
    require_owner(txn, scope, owner)
    if name.startswith("SANTI_"):
        raise InvalidError(
            "Names that begin with SANTI_ are reserved. Choose another.", field="name"
        )
    if value.startswith("env://"):
        if len(value.encode()) > 256:
            raise InvalidError(
                "The env:// reference is too long to name a variable.", field="value"
            )
        REFERENCES.put(txn, value, None)
    old = DECLARATIONS.get(txn, join_key(owner, name))
    declaration = Declaration(scope, owner, name, value, old.created if old else txn.now, txn.now)
    DECLARATIONS.put(txn, join_key(owner, name), declaration)
    txn.emit(DeclarationChanged(scope, owner, name, declaration))
    txn.hooks.on_declaration_change(txn, scope, owner, name)
    return declaration


def delete_declaration(txn: Txn, scope: Owner, owner: str, name: str) -> None:
    require_owner(txn, scope, owner)
    if DECLARATIONS.get(txn, join_key(owner, name)) is None:
        raise NotFoundError(
            f"{owner} does not declare {name[:80]!r}. Check the name.", field="name"
        )
    DECLARATIONS.delete(txn, join_key(owner, name))
    txn.emit(DeclarationChanged(scope, owner, name, None))
    txn.hooks.on_declaration_change(txn, scope, owner, name)


def get_declared_variables(txn: Txn, soul: str, strand: str) -> dict[str, str]:
    """The soul's declarations, overlaid by the strand's.

    Of its soul's, a child gets only those that its owner has with the same value.
    """
    variables = {name: each.value for name, each in DECLARATIONS.scan(txn, soul)}
    if variables and (record := STRANDS.get(txn, strand)) and record.owner:
        owner = STRANDS.require(txn, record.owner.strand)
        allowed = get_declared_variables(txn, owner.soul, owner.id)
        variables = {name: value for name, value in variables.items() if allowed.get(name) == value}
    return variables | {name: each.value for name, each in DECLARATIONS.scan(txn, strand)}


def require_owner(txn: Txn, scope: Owner, owner: str) -> None:
    (require_live_soul if scope == "soul" else STRANDS.require)(txn, owner)
