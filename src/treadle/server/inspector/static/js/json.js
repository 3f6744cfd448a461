// JSON that keeps every number's digits. One that JavaScript would round or respell stays as its source text.

const exactly = (_, value, { source }) =>
  typeof value === "number" && String(value) !== source ? JSON.rawJSON(source) : value;

export const parse = (text) => JSON.parse(text, exactly);
export const pretty = (value) => JSON.stringify(value, null, 2);
export const isNumber = (value) => typeof value === "number" || JSON.isRawJSON(value);
export const isContainer = (value) => typeof value === "object" && value !== null && !isNumber(value);
export const isObject = (value) => isContainer(value) && !Array.isArray(value);

/** For text that a person typed into the field with this label. */
export function parseTyped(text, label) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${label} is not valid JSON. ${error.message}`);
  }
}
