// The messages of run-time errors.
#include "ir/graph.h"

#include <string.h>

enum { MAX_CALLS_AT_EACH_END = 3 }; // keeps a deep call stack readable

void message_add_piece(Compiler *c, Message *message, MessagePiece piece) {
    message->text = format(c, "%s%c", message->text ? message->text : "", MESSAGE_PIECE_MARKER);
    APPEND(c, message->pieces, piece);
}

void message_add_text(Compiler *c, Message *message, const char *text, size_t length) {
    message_add_piece(c, message, (MessagePiece){.kind = PRINT_TEXT, .text = format(c, "%.*s", (int)length, text)});
}

void message_add_callers(const Graph *graph, Message *message) {
    Compiler *c = graph->compiler;
    LIST(Span) spans = {0}; // the error's span, and then those of its callers
    for (const Origin *origin = c->origin; origin; origin = origin->caller)
        if (span_is_users(origin->span))
            APPEND(c, spans, origin->span);
    if (spans.count < 2)
        return;
    Text text = {.compiler = c};
    for (int i = 1; i < spans.count; i++) {
        if (i <= MAX_CALLS_AT_EACH_END || i >= spans.count - MAX_CALLS_AT_EACH_END)
            text_add(&text, "%s from %s", i == 1 ? " (called" : ",", format_source_location(graph, spans.items[i]));
        else if (i == MAX_CALLS_AT_EACH_END + 1)
            text_add(&text, ", ...");
    }
    text_add(&text, ")");
    message_add_text(c, message, text_string(&text), text.length);
}

MessagePieceList message_split(Compiler *c, const Message *message) {
    MessagePieceList pieces = {0};
    const char *literal = message->text, *rest = literal;
    for (int next_piece = 0;;) {
        bool is_piece = *rest == MESSAGE_PIECE_MARKER && next_piece < message->pieces.count;
        bool is_size = rest[0] == '{' && rest[1] == '}';
        if (*rest && !is_piece && !is_size) {
            rest++;
            continue;
        }
        if (rest > literal)
            APPEND(c, pieces, (MessagePiece){PRINT_TEXT, .text = format(c, "%.*s", (int)(rest - literal), literal)});
        if (!*rest)
            return pieces;
        APPEND(c, pieces,
               is_piece ? message->pieces.items[next_piece++]
                        : (MessagePiece){PRINT_NUMBER, "", .dtype = DTYPE_I64, .size_count = 1});
        literal = rest += is_piece ? 1 : strlen("{}");
    }
}

const char *message_string(Compiler *c, const Message *message) {
    Text text = {.compiler = c};
    MessagePieceList pieces = message_split(c, message);
    int next_size = 0;
    FOR_EACH (piece, pieces) {
        VERIFY(c, next_size + piece.size_count <= message->values.count);
        text_add(&text, "%s",
                 piece.kind == PRINT_TEXT ? piece.text
                 : piece.description      ? piece.description
                                          : size_string(message->values.items[next_size]));
        next_size += piece.size_count;
    }
    return text_string(&text);
}

Message message_without_values(Compiler *c, const Message *message) {
    Message result = {.span = message->span};
    const char *text = message_string(c, message);
    message_add_text(c, &result, text, strlen(text));
    return result;
}
